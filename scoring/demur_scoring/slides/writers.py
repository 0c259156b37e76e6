"""The overlay image and the GeoJSON file that show a slide's tile decisions."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFont

from demur_core.score import ABSTAIN
from demur_scoring.slides.tissue_detection import TissueDetection

_TINT_ALPHA = 150
_MIN_OVERLAY_WIDTH_PX = 800


def draw_overlay(
    tissue: TissueDetection, tiles: pl.DataFrame, labels: tuple[str, str], notes: Sequence[str]
) -> Image.Image:
    """Return the slide's thumbnail with each tile tinted by its decision.

    Args:
        tissue: Provides the thumbnail and its scale.
        tiles: The columns `row`, `column` and `decision`.
        labels: The negative and the positive label.
        notes: Lines that are drawn below the legend, since the image may be shared on its own.
    """
    colours = _get_decision_colours(labels)
    tints = np.zeros((*tissue.mask.shape, 4), np.uint8)
    for decision, colour in colours.items():
        selected = tiles.filter(pl.col("decision") == decision)
        tints[selected["row"].to_numpy(), selected["column"].to_numpy()] = (*colour, _TINT_ALPHA)
    tint_layer = Image.fromarray(tints.repeat(tissue.cell_px, 0).repeat(tissue.cell_px, 1))

    width_px = max(tissue.thumbnail.width, _MIN_OVERLAY_WIDTH_PX)
    line_px = width_px // 36
    overlay = Image.new(
        "RGB", (width_px, tissue.thumbnail.height + (len(notes) + 2) * line_px), "white"
    )
    overlay.paste(tissue.thumbnail)
    overlay.paste(tint_layer, mask=tint_layer)

    draw = ImageDraw.Draw(overlay)
    font = ImageFont.load_default(0.7 * line_px)
    margin_px = line_px / 2
    x, y = margin_px, tissue.thumbnail.height + margin_px
    for line_index, note in enumerate(notes, start=1):
        # Pillow's default font has no superscripts.
        draw.text((x, y + line_index * line_px), note.replace("mm²", "sq. mm"), "black", font)
    for decision, colour in colours.items():
        draw.rectangle((x, y, x + 0.8 * line_px, y + 0.8 * line_px), colour)
        draw.text((x + line_px, y), decision, "black", font)
        x += draw.textlength(decision, font) + 2 * line_px
    return overlay


def write_geojson(
    path: Path, tiles: pl.DataFrame, labels: tuple[str, str], summary: Mapping[str, Any]
) -> None:
    """Write `tiles` as QuPath tile objects, streamed from a template since there may be millions.

    Args:
        path: The output file.
        tiles: The columns `x`, `y`, `width`, `height`, `decision`, `confidence` and `reason`.
        labels: The negative and the positive label.
        summary: The value of the collection's `demur` member.
    """
    classifications = {
        decision: json.dumps({"name": decision, "color": colour})
        for decision, colour in _get_decision_colours(labels).items()
    }
    rows = tiles.select("x", "y", "width", "height", "decision", "confidence", "reason").iter_rows()
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"type":"FeatureCollection","demur":{json.dumps(summary)},"features":[')
        for index, (x, y, width, height, decision, confidence, reason) in enumerate(rows):
            right, bottom = x + width, y + height
            ring = f"[{x},{y}],[{right},{y}],[{right},{bottom}],[{x},{bottom}],[{x},{y}]"
            measurements = (
                "" if confidence is None else f',"measurements":{{"confidence":{confidence}}}'
            )
            name = f',"name":"{reason}"' if reason else ""
            file.write(
                f'{"," if index else ""}\n{{"type":"Feature",'
                f'"geometry":{{"type":"Polygon","coordinates":[[{ring}]]}},'
                f'"properties":{{"objectType":"tile","classification":{classifications[decision]}'
                f"{measurements}{name}}}}}"
            )
        file.write("\n]}\n")


def _get_decision_colours(labels: tuple[str, str]) -> dict[str, tuple[int, int, int]]:
    """Blue, red and yellow, which are distinguishable with common colour vision deficiencies."""
    return {labels[0]: (0, 114, 178), labels[1]: (215, 25, 28), ABSTAIN: (240, 228, 66)}
