import json

import numpy as np
import polars as pl
import pytest
import shapely
from PIL import Image

from demur_core.errors import BadInput
from demur_scoring.scorer import Scorer
from demur_scoring.slides.tiling import TILER
from demur_service.pipelines.slide import RESULT_FILES, predict_slide
from tests.support.certified import make_certificate
from tests.support.drift_certificate import FAMILIAR_BLUENESS, SHIFTED_BLUENESS, build_drift_fields
from tests.support.images import encode_with_pillow
from tests.support.models import SIZE_PX, make_model, make_tile_pixels
from tests.support.slides import (
    LAYOUT,
    SPACING_UM_PX,
    find_cells,
    make_slide_pixels,
    remove_tiff_tiles,
    write_dicom_slide,
    write_tiff_slide,
)

OUTCOMES = {
    "+": ("tumor", None),
    "-": ("non-tumor", None),
    "?": ("abstain", "low_confidence"),
    "f": ("abstain", "blank"),
}
EXPECTED = [(row, column, *OUTCOMES[LAYOUT[row][column]]) for row, column in find_cells(OUTCOMES)]


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("pipeline") / "model", spacing_um_px=SPACING_UM_PX)
    return Scorer(model, "cpu", thread_count=2)


@pytest.fixture
def slide(tmp_path):
    return write_tiff_slide(tmp_path / "slide.tif", make_slide_pixels())


def predict(path, scorer, tiler=None, **options):
    certificate = make_certificate(scorer.model.fingerprint, tiler=tiler, demonstration=True)
    return predict_slide(path, scorer, certificate, **options)


def get_outcomes(result):
    return result.tiles.select("row", "column", "decision", "reason").rows()


def save_result(result, directory):
    result.save(directory)
    return directory


@pytest.mark.parametrize("variant", ["generic", "svs", "ome", "dicom", "png"])
@pytest.mark.parametrize(("zoom", "level", "side_px"), [(1, 0, 32), (2, 0, 64), (4, 1, 32)])
def test_all_formats_and_spacings_give_equal_decisions(
    tmp_path, scorer, variant, zoom, level, side_px
):
    path, pixels, spacing_um_px = tmp_path / "slide", make_slide_pixels(zoom), 0.5 / zoom
    if variant == "dicom":
        write_dicom_slide(path, pixels, spacing_um_px)
    elif variant == "png":
        path.write_bytes(encode_with_pillow(pixels, dpi=(25_400 / spacing_um_px,) * 2))
        level, side_px = 0, SIZE_PX * zoom
    else:
        write_tiff_slide(path, pixels, spacing_um_px, variant)
    result = predict(path, scorer)
    assert (result.grid.level_index, result.grid.side_px) == (level, side_px)
    assert get_outcomes(result) == EXPECTED
    stride_px = SIZE_PX * zoom
    assert result.tiles.select("y", "x", "width", "height").rows() == [
        (row * stride_px, column * stride_px, stride_px, stride_px) for row, column, *_ in EXPECTED
    ]


def test_tile_score_equals_single_image_score(slide, scorer):
    pixels = make_slide_pixels()
    for x, y, confidence in predict(slide, scorer).tiles.select("x", "y", "confidence").rows():
        (expected,) = scorer.score_images(
            [encode_with_pillow(pixels[y : y + SIZE_PX, x : x + SIZE_PX])]
        )
        assert confidence == (None if expected.reason else expected.confidence)


@pytest.mark.parametrize("background", [(212, 215, 218), (255, 255, 255), (0, 0, 0)])
def test_background_of_any_intensity_is_not_tissue(tmp_path, scorer, background):
    pixels = make_slide_pixels()
    pixels[(pixels == 242).all(axis=2)] = background
    assert get_outcomes(predict(write_tiff_slide(tmp_path / "slide", pixels), scorer)) == EXPECTED


@pytest.mark.parametrize(("symbol", "count"), [(".", 0), ("+", 6)])
def test_slide_of_only_background_or_only_tissue(tmp_path, scorer, symbol, count):
    path = write_tiff_slide(tmp_path / "slide", make_slide_pixels(layout=[symbol * 3] * 2))
    output_directory = save_result(predict(path, scorer), tmp_path / "out")
    assert json.loads((output_directory / "summary.json").read_text())["tiles"]["tumor"] == count
    assert len(json.loads((output_directory / "tiles.geojson").read_text())["features"]) == count


def test_output_files_are_consistent(slide, scorer, tmp_path):
    result = predict(slide, scorer)
    output_directory = save_result(result, tmp_path / "out")
    table = pl.read_csv(output_directory / "tiles.csv")
    assert "y_pred" not in table.columns
    assert table["demonstration"].all()
    collection = json.loads((output_directory / "tiles.geojson").read_text())
    assert collection["demur"] == json.loads((output_directory / "summary.json").read_text())
    assert collection["demur"]["tiles"] == {"non-tumor": 8, "tumor": 4, "abstain": 2}
    overlay = np.asarray(Image.open(output_directory / "overlay.png"), float)
    cell_px = result.tissue.cell_px
    classes = [feature["properties"]["classification"] for feature in collection["features"]]
    colours = {entry["name"]: entry["color"] for entry in classes}
    for feature, tile in zip(collection["features"], table.rows(named=True), strict=True):
        square = shapely.box(tile["x"], tile["y"], tile["x"] + SIZE_PX, tile["y"] + SIZE_PX)
        assert shapely.from_geojson(json.dumps(feature)).equals(square)
        assert feature["properties"]["classification"]["name"] == tile["decision"]
        pixel = overlay[tile["row"] * cell_px + 2, tile["column"] * cell_px + 2]
        assert min(colours, key=lambda n: np.linalg.norm(pixel - colours[n])) == tile["decision"]
    assert overlay[2, 2].tolist() == [242] * 3


@pytest.mark.parametrize("tiler", [None, "another-tiler", TILER])
def test_bounds_are_shown_only_for_tiles_of_this_tiler(slide, scorer, tmp_path, tiler):
    output_directory = save_result(predict(slide, scorer, tiler), tmp_path / "out")
    assert any(b"at_most" in (output_directory / name).read_bytes() for name in RESULT_FILES) == (
        tiler == TILER
    )


def test_rejected_tile_abstains_under_accept_all_policy(slide, scorer):
    assert predict(slide, scorer, policy_name="everything").summary["reasons"] == {"blank": 1}


def test_certificate_of_other_model_is_rejected(slide, scorer):
    with pytest.raises(BadInput, match="fingerprints differ"):
        predict_slide(slide, scorer, make_certificate("0" * 64, tiler=TILER))


@pytest.mark.parametrize("stated_um_px", [None, 25_400 / 72])
def test_slide_without_spacing_requires_override(tmp_path, scorer, stated_um_px):
    path = write_tiff_slide(tmp_path / "slide", make_slide_pixels(), stated_um_px)
    with pytest.raises(BadInput, match="states no scale"):
        predict(path, scorer)
    assert get_outcomes(predict(path, scorer, spacing_um_px=0.5)) == EXPECTED


@pytest.mark.parametrize(
    ("spacing_um_px", "cause"),
    [(2, "too far"), (0.05, "smaller than one tile"), (np.nan, "is not between")],
)
def test_unusable_spacing_is_rejected(slide, scorer, spacing_um_px, cause):
    with pytest.raises(BadInput, match=cause):
        predict(slide, scorer, spacing_um_px=spacing_um_px)


def test_model_without_spacing_is_rejected(slide, tmp_path):
    with pytest.raises(BadInput, match="model states no µm/px"):
        predict(slide, Scorer(make_model(tmp_path / "model"), "cpu"))


def test_progress_ends_at_the_total_and_can_cancel(slide, scorer):
    counts_by_stage = {}
    predict(
        slide, scorer, on_progress=lambda stage, *counts: counts_by_stage.update({stage: counts})
    )
    assert counts_by_stage == {"Finding tissue": (60, 60), "Scoring": (14, 14)}

    def cancel(stage, done, total):
        if stage == "Scoring" and done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict(slide, scorer, on_progress=cancel)


@pytest.mark.parametrize("zoom", [1, 4])
def test_unscored_area_is_reported(tmp_path, scorer, zoom):
    pixels = make_slide_pixels()
    pixels[:64, 320:] = pixels[192:, 32:64] = (200, 90, 160)  # In the right and bottom strips.
    pixels[128:160, :96] = (240, 232, 238)  # Three tiles that are too pale to be scores.
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    summary = predict(write_tiff_slide(tmp_path / "slide", pixels, 0.5 / zoom), scorer).summary
    pixel_mm2, tile_mm2 = 0.0005**2, (SIZE_PX * 0.0005) ** 2
    total_mm2 = 340 * 204 * pixel_mm2
    assert summary["area_mm2"] == pytest.approx(
        {
            "total": total_mm2,
            "scored": 14 * tile_mm2,
            "not_scored": total_mm2 - 14 * tile_mm2,
            "partial_tiles": total_mm2 - 60 * tile_mm2,
            "no_tissue_detected": 46 * tile_mm2,
        }
    )
    assert summary["unscored_tissue_mm2"] == pytest.approx(
        {"partial_tiles": (64 * 20 + 12 * 32) * pixel_mm2, "pale": 3 * tile_mm2}
    )


@pytest.mark.parametrize("margin_px", [0, 1, 2, 31])
def test_background_is_not_reported_as_unscored_tissue(tmp_path, scorer, margin_px):
    pixels = np.pad(make_slide_pixels()[:160, :320], [(0, margin_px)] * 2 + [(0, 0)], "edge")
    summary = predict(write_tiff_slide(tmp_path / "slide", pixels), scorer).summary
    assert summary["unscored_tissue_mm2"] == {"partial_tiles": 0, "pale": 0}


def test_tissue_is_detected_despite_empty_reduced_tile(slide, scorer):
    remove_tiff_tiles(slide, 1, {0})
    assert get_outcomes(predict(slide, scorer)) == EXPECTED


def test_compression_artefacts_beside_tissue_are_not_pale_tissue(tmp_path, scorer):
    path = write_tiff_slide(tmp_path / "slide", make_slide_pixels(4), 0.125, compression="jpeg")
    assert predict(path, scorer).summary["unscored_tissue_mm2"]["pale"] == 0


def test_overlay_shows_partial_tiles_untinted(tmp_path, scorer):
    pixels = make_slide_pixels()
    pixels[:, 320:] = pixels[192:] = (200, 90, 160)
    result = predict(write_tiff_slide(tmp_path / "slide", pixels), scorer)
    cell_px = result.tissue.cell_px
    width_px, height_px = result.tissue.thumbnail.size
    assert (width_px, height_px) == (340 * cell_px / SIZE_PX, 204 * cell_px / SIZE_PX)
    overlay = np.asarray(Image.open(save_result(result, tmp_path / "out") / "overlay.png"))
    assert (overlay[:height_px, 10 * cell_px : width_px] == (200, 90, 160)).all()
    assert (overlay[6 * cell_px : height_px, :width_px] == (200, 90, 160)).all()


@pytest.mark.parametrize(
    ("blueness", "expected_bounds"), [(FAMILIAR_BLUENESS, True), (SHIFTED_BLUENESS, False)]
)
def test_slide_that_raises_the_drift_warning_shows_no_bounds(
    tmp_path, scorer, blueness, expected_bounds
):
    rows = [[make_tile_pixels(blueness, [row, column]) for column in range(8)] for row in range(8)]
    pixels = np.vstack([np.hstack(row) for row in rows])
    pixels = np.pad(pixels, [(0, 4 * SIZE_PX), (0, 0), (0, 0)], constant_values=245)
    fields = build_drift_fields(scorer.model)
    certificate = make_certificate(scorer.model.fingerprint, tiler=TILER, **fields)
    slide = write_tiff_slide(tmp_path / "slide.tif", pixels)
    summary = predict_slide(slide, scorer, certificate).summary
    notes = " ".join(summary["notes"])
    assert ("bounds" in (summary["guarantee"] or {})) == expected_bounds
    assert ("The certified error rates" in notes) == expected_bounds
    assert ("Warning: drift" in notes) != expected_bounds
