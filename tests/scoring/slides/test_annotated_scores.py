import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demur_core.errors import BadInput
from demur_scoring.images.image import DecodedImage, compute_image_hash
from demur_scoring.slides.annotated_scores import pair_annotations, score_annotated_slides
from demur_scoring.slides.annotations import UNCLASSIFIED, read_regions
from demur_scoring.slides.tiling import TILER
from tests.support.models import SIZE_PX
from tests.support.slides import find_cells, make_annotation, make_slide_pixels, write_annotations

TUMOURS = [make_annotation("Tumor", *cell) for cell in find_cells("+")]


def score_features(slide, scorer, features, **options):
    annotation_path = write_annotations(slide.with_suffix(".geojson"), *features)
    return score_annotated_slides({slide: annotation_path}, scorer, **options)


def get_positive_cells(table):
    return [(y // SIZE_PX, x // SIZE_PX) for y, x in table.filter(y_true=1).select("y", "x").rows()]


def test_table_has_tiler_when_all_tissue_is_labelled(slide, scorer):
    table = score_features(slide, scorer, TUMOURS, unannotated_label="non-tumor").table
    assert get_positive_cells(table) == find_cells("+")
    assert table.height == len(find_cells("+-?f"))
    assert table.select("tiler", "model", "kind", "slide").unique().rows() == [
        (TILER, scorer.model.fingerprint, "softmax", str(slide))
    ]
    assert table.filter(reason="blank")["confidence"].to_list() == [None]
    assert table["image_hash"][0] == compute_image_hash(
        DecodedImage(make_slide_pixels()[32:64, 32:64])
    )


def test_table_has_no_tiler_when_tiles_are_excluded(slide, scorer):
    scores = score_features(slide, scorer, TUMOURS)
    assert (scores.table.height, scores.excluded_count) == (4, 10)
    assert "tiler" not in scores.table.columns
    assert "--unannotated" in scores.summary["notes"][0]


def test_smallest_annotation_takes_precedence_and_classes_are_mapped(slide, scorer):
    features = [*TUMOURS, make_annotation("Stroma", 0, 0, 6, 10)]
    scores = score_features(slide, scorer, features, label_by_class={"stroma": "Non-Tumor"})
    assert (get_positive_cells(scores.table), scores.excluded_count) == (find_cells("+"), 0)


def test_holes_and_points_are_excluded(slide, scorer):
    ring = make_annotation("Tumor", 1, 1, 1, 3)
    ring["geometry"]["coordinates"] += make_annotation("", 1.1, 2.1, 0.8, 0.8)["geometry"][
        "coordinates"
    ]
    point = make_annotation("Mitosis", 0, 0) | {
        "geometry": {"type": "Point", "coordinates": [80, 80]}
    }
    assert get_positive_cells(score_features(slide, scorer, [ring, point]).table) == [
        (1, 1),
        (1, 3),
    ]


@pytest.mark.parametrize("document", [TUMOURS[:1], TUMOURS[0]], ids=["list", "feature"])
def test_feature_list_and_single_feature_are_read(slide, scorer, tmp_path, document):
    (annotation_path := tmp_path / "a.json").write_text(json.dumps(document))
    assert get_positive_cells(score_annotated_slides({slide: annotation_path}, scorer).table) == [
        (1, 1)
    ]


@pytest.mark.parametrize(
    ("features", "options", "cause"),
    [
        ([make_annotation("Necrosis", 1, 1)], {}, "slide 1: .*'Necrosis'"),
        ([make_annotation(None, 1, 1)], {}, "'unclassified'"),
        ([make_annotation("Tumor", 1, 1, objectType="tile")], {}, "annotations alone"),
        ([make_annotation("Tumor", 100, 100)], {}, "outside the slide"),
        ([make_annotation("Tumor", 0, 0)], {}, "no tile with tissue"),
        ([make_annotation("Tumor", float("nan"), 0)], {}, "not GeoJSON"),
        ([{"geometry": 3}, 4], {}, "not GeoJSON"),
        (TUMOURS, {"unannotated_label": "healthy"}, "'healthy' is not a label"),
    ],
)
def test_invalid_annotations_are_rejected(slide, scorer, features, options, cause):
    with pytest.raises(BadInput, match=cause):
        score_features(slide, scorer, features, **options)


def test_slides_are_paired_by_name_and_never_share_annotations(tmp_path):
    first, second = tmp_path / "a.svs", tmp_path / "b.svs"
    assert pair_annotations([first, second], [tmp_path])[second] == tmp_path / "b.geojson"
    with pytest.raises(BadInput, match="once for each"):
        pair_annotations([first, second], [tmp_path / "a.geojson"])
    with pytest.raises(BadInput, match="used twice"):
        pair_annotations([first, tmp_path / "other" / "a.svs"], [tmp_path])


SQUARE_RING = [[0, 0], [128, 0], [128, 128], [0, 128], [0, 0]]
INNER_RING = [[4, 4], [124, 4], [124, 124], [4, 124], [4, 4]]
SPIRAL_RING = [*SQUARE_RING[:-1], *INNER_RING[:-1], [0, 0]]
CORNER_RING = [[0, 0], [8, 0], [8, 8], [0, 8], [0, 0]]
HOLE_RING = [[32, 32], [32, 64], [64, 64], [64, 32], [32, 32]]


@pytest.mark.parametrize(
    "geometry",
    [
        {"type": "Polygon", "coordinates": [SQUARE_RING[:-1] * 2 + [[0, 0]]]},
        {"type": "Polygon", "coordinates": [SPIRAL_RING]},
        {"type": "Polygon", "coordinates": [SQUARE_RING + SQUARE_RING[::-1]]},
        {"type": "Polygon", "coordinates": [SPIRAL_RING + SPIRAL_RING[::-1]]},
        {"type": "Polygon", "coordinates": [SQUARE_RING + SQUARE_RING[::-1] + CORNER_RING]},
        {"type": "MultiPolygon", "coordinates": [[SQUARE_RING], [INNER_RING]]},
        {"type": "MultiPolygon", "coordinates": [[SQUARE_RING], [SQUARE_RING[::-1]]]},
    ],
    ids=[
        "traced-twice",
        "spiral",
        "retraced-in-reverse",
        "spiral-retraced-in-reverse",
        "retraced-in-reverse-with-loop",
        "nested-parts",
        "equal-parts",
    ],
)
def test_self_overlapping_annotation_keeps_its_area(slide, scorer, geometry):
    feature = make_annotation("Tumor", 0, 0) | {"geometry": geometry}
    table = score_features(slide, scorer, [feature], unannotated_label="non-tumor").table
    assert get_positive_cells(table) == [cell for cell in find_cells("+-?f") if max(cell) < 4]


@pytest.mark.parametrize(
    "rings",
    [[SQUARE_RING + HOLE_RING + [[0, 0]]], [SQUARE_RING + SQUARE_RING[::-1], HOLE_RING]],
    ids=["keyhole", "hole-in-retraced-outline"],
)
def test_repair_preserves_holes(slide, scorer, rings):
    feature = make_annotation("Tumor", 0, 0) | {
        "geometry": {"type": "Polygon", "coordinates": rings}
    }
    table = score_features(slide, scorer, [feature], unannotated_label="non-tumor").table
    expected = [cell for cell in find_cells("+-?f") if max(cell) < 4 and cell != (1, 1)]
    assert get_positive_cells(table) == expected


def test_hole_that_covers_the_outline_is_rejected(slide, scorer):
    geometry = {"type": "Polygon", "coordinates": [SQUARE_RING, SQUARE_RING[::-1]]}
    with pytest.raises(BadInput, match="holes cover"):
        score_features(slide, scorer, [make_annotation("Tumor", 0, 0) | {"geometry": geometry}])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)), min_size=3, max_size=8))
def test_retracing_in_reverse_never_reduces_the_area(tmp_path_factory, points):
    def read_area(ring):
        feature = {"geometry": {"type": "Polygon", "coordinates": [ring]}, "properties": None}
        path = write_annotations(tmp_path_factory.getbasetemp() / "ring.geojson", feature)
        return sum(region.geometry.area for region in read_regions(path, {UNCLASSIFIED: 0}))

    ring = [*points, points[0]]
    assert read_area(ring + ring[::-1]) >= read_area(ring) - 1e-6
