"""The slide workflow of `demur slide` and slide jobs: tile, score, decide and write the results."""

import json
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from demur_calibration.certificate import Certificate
from demur_calibration.decision import (
    GUARANTEE_DRIFTED,
    Guarantee,
    apply_policy_to_arrays,
    validate_certificate_for_model,
)
from demur_calibration.monitoring.drift_test import find_first_drift_index
from demur_calibration.reporting.text import DRIFT_WARNING
from demur_calibration.tables.writers import write_table
from demur_core.score import ABSTAIN, Score
from demur_scoring.scorer import Scorer
from demur_scoring.slides.readers.factory import open_slide
from demur_scoring.slides.tile_scoring import score_tiles
from demur_scoring.slides.tiling import (
    TILER,
    ProgressCallback,
    TileGrid,
    build_tile_grid,
    ignore_progress,
)
from demur_scoring.slides.tissue_detection import TissueDetection, detect_tissue
from demur_scoring.slides.unscored_area import SlideAreas, compute_areas
from demur_scoring.slides.writers import draw_overlay, write_geojson

OVERLAY_FILE = "overlay.png"
GEOJSON_FILE = "tiles.geojson"
TABLE_FILE = "tiles.csv"
SUMMARY_FILE = "summary.json"
RESULT_FILES = OVERLAY_FILE, GEOJSON_FILE, TABLE_FILE, SUMMARY_FILE

_SCOPE_NOTE = "Decisions are about single tiles. Nothing is claimed about the slide or the patient."
_BOUNDS_NOTE = f"The certified error rates of tiles, and their population, are in {SUMMARY_FILE}."
_OTHER_TILER_NOTE = "No error rate is certified: the calibration tiles were not cut by this tiler."
_SHIFTED_SLIDE_NOTE = "No error rate is certified for the tiles of this slide."
_DRIFTED_NOTE = "The API key has drifted: every tile abstains, and no error rate is certified."
_DRIFT_SAMPLE_SIZE = 1000
_DEMONSTRATION_NOTE = "Demonstration certificate: not for clinical use."


@dataclass(frozen=True, eq=False)
class SlideResult:
    """The decision for each tissue tile of a slide."""

    tiles: pl.DataFrame
    """The rows of tiles.csv. There is no `y_pred`, which would reveal an abstention's label."""
    grid: TileGrid
    tissue: TissueDetection
    areas: SlideAreas
    certificate: Certificate
    policy_name: str
    sampled_scores: list[Score]
    """A random sample of the tiles, for the drift test."""
    is_drifted: bool = False

    def mark_drifted(self) -> Self:
        """Return the result for a drifted API key: every tile abstains, and there are no bounds."""
        tiles = self.tiles.with_columns(decision=pl.lit(ABSTAIN), reason=pl.lit(GUARANTEE_DRIFTED))
        return replace(self, tiles=tiles, is_drifted=True)

    @property
    def has_drift_warning(self) -> bool:
        """Whether the drift test would fire on these tiles if they were independent."""
        reference = self.certificate.data.drift_reference
        return find_first_drift_index(reference, self.sampled_scores) is not None

    @property
    def guarantee(self) -> Guarantee | None:
        """None for another population: tiles that raise the drift warning, or another tiler's."""
        guarantee = Guarantee.from_certificate(self.certificate, self.policy_name)
        if self.is_drifted:
            return guarantee.mark_drifted()
        return guarantee if self.certificate.tiler == TILER and not self.has_drift_warning else None

    @property
    def notes(self) -> list[str]:
        """The caveats that the output files carry."""
        if self.is_drifted:
            bounds_note = _DRIFTED_NOTE
        elif self.certificate.tiler != TILER:
            bounds_note = _OTHER_TILER_NOTE
        else:
            bounds_note = _BOUNDS_NOTE if self.guarantee else _SHIFTED_SLIDE_NOTE
        return [
            _SCOPE_NOTE,
            bounds_note,
            *([DRIFT_WARNING] if self.has_drift_warning else []),
            *([_DEMONSTRATION_NOTE] if self.certificate.demonstration else []),
            *self.areas.format_notes(),
        ]

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        certificate, guarantee = self.certificate, self.guarantee
        counts = dict(self.tiles["decision"].value_counts().iter_rows())
        reason_counts = self.tiles["reason"].drop_nulls().value_counts().sort("reason")
        return {
            "format": 1,
            "model": certificate.model,
            "certificate": certificate.id,
            "policy": self.policy_name,
            "demonstration": certificate.demonstration,
            "tiler": TILER,
            "level": self.grid.level_index,
            "tile_um": round(self.grid.side_px * self.grid.spacing_um_px, 2),
            "tiles": {name: counts.get(name, 0) for name in (*certificate.labels, ABSTAIN)},
            "reasons": dict(reason_counts.iter_rows()),
            "tiles_without_tissue": self.tissue.mask.size - self.tiles.height,
            **self.areas.to_summary(),
            "guarantee": guarantee.model_dump(mode="json") if guarantee else None,
            "notes": self.notes,
        }

    def save(self, output_directory: Path) -> None:
        """Write RESULT_FILES. The summary is last, so its presence means that all are complete."""
        labels, summary = self.certificate.labels, self.summary
        output_directory.mkdir(parents=True, exist_ok=True)
        (output_directory / SUMMARY_FILE).unlink(missing_ok=True)
        overlay = draw_overlay(self.tissue, self.tiles, labels, self.notes)
        overlay.save(output_directory / OVERLAY_FILE, compress_level=1)
        write_geojson(output_directory / GEOJSON_FILE, self.tiles, labels, summary)
        table = self.tiles.with_columns(demonstration=pl.lit(self.certificate.demonstration))
        write_table(table, output_directory / TABLE_FILE)
        (output_directory / SUMMARY_FILE).write_text(json.dumps(summary, indent=2) + "\n")


def predict_slide(
    path: Path,
    scorer: Scorer,
    certificate: Certificate,
    policy_name: str | None = None,
    spacing_um_px: float | None = None,
    on_progress: ProgressCallback = ignore_progress,
) -> SlideResult:
    """Score every tissue tile of a slide, and apply a certified policy to the scores.

    Args:
        path: The slide's file, or the directory of a DICOM series.
        scorer: A scorer with a thread per CPU.
        certificate: A certificate of the scorer's model.
        policy_name: One of its policies, or None for the default.
        spacing_um_px: Overrides the slide's pixel spacing.
        on_progress: Called during tissue detection and scoring.

    Raises:
        BadInput: The certificate or policy does not match, or the slide is unusable.
    """
    certificate = validate_certificate_for_model(scorer.model, certificate)
    policy_name = certificate.resolve_policy_name(policy_name)
    scorer = scorer.with_ood_check(certificate.ood_check)
    with closing(open_slide(path)) as slide:
        grid = build_tile_grid(slide, scorer.model.preprocessing, spacing_um_px)
        tissue = detect_tissue(slide, grid, on_progress)
        areas = compute_areas(slide.levels[grid.level_index], grid, tissue)
        scores = score_tiles(slide, grid, tissue.mask, scorer, on_progress)
    outcomes = apply_policy_to_arrays(
        certificate.policy(policy_name),
        certificate.labels,
        scores["y_pred"].to_numpy(),
        scores["confidence"].to_numpy(),
        scores["reason"].to_list(),
    )
    tiles = scores.select(
        *("row", "column", "x", "y", "width", "height"),
        decision=pl.Series(outcomes.decisions, dtype=pl.String),
        confidence=pl.col("confidence").fill_nan(None),
        reason=pl.Series(outcomes.reasons, dtype=pl.String),
    )
    sample = scores.sample(min(scores.height, _DRIFT_SAMPLE_SIZE), shuffle=True, seed=0)
    rows = sample.select("y_pred", "confidence", "reason", "ood_distance").iter_rows()
    sampled_scores = [
        Score(y_pred, confidence, reason, ood_distance=distance)
        for y_pred, confidence, reason, distance in rows
    ]
    return SlideResult(tiles, grid, tissue, areas, certificate, policy_name, sampled_scores)
