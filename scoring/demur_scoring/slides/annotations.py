"""Ground-truth labels of a slide's tiles, from QuPath annotations in GeoJSON."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray
from shapely.geometry.base import BaseGeometry

from demur_core.errors import BadInput
from demur_scoring.slides.readers.base import PyramidLevel
from demur_scoring.slides.tiling import TileGrid

MAX_ANNOTATION_BYTES = 256 * 2**20
UNCLASSIFIED = "unclassified"

_PARSE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    RecursionError,
    shapely.errors.ShapelyError,
)


@dataclass(frozen=True)
class Region:
    """An annotated area in full-resolution pixels, and its class index."""

    geometry: BaseGeometry
    y_true: int


def read_regions(path: Path, class_index_by_name: Mapping[str, int]) -> list[Region]:
    """Read the annotations that have an area; points and lines are skipped.

    Args:
        path: A GeoJSON file.
        class_index_by_name: The class index of each casefolded annotation class.

    Raises:
        BadInput: The file is too large or malformed, or has detections or an unknown class.
    """
    if path.stat().st_size > MAX_ANNOTATION_BYTES:
        raise BadInput(f"the annotations are over {MAX_ANNOTATION_BYTES // 2**20} MiB")
    try:
        annotations = list(_iter_annotations(json.loads(path.read_bytes())))
    except BadInput:
        raise
    except _PARSE_ERRORS:
        raise BadInput("the annotations are not GeoJSON features as QuPath exports them") from None
    unknown_names = {name for name, _ in annotations if name.casefold() not in class_index_by_name}
    if unknown_names:
        raise BadInput(
            "the annotations have classes that are not labels of the model: "
            f"{', '.join(map(repr, sorted(unknown_names)[:8]))}. Map each with --class NAME=LABEL"
        )
    return [Region(area, class_index_by_name[name.casefold()]) for name, area in annotations]


def label_tiles(
    regions: list[Region], grid: TileGrid, base_level: PyramidLevel
) -> np.ma.MaskedArray[Any, Any]:
    """Return each tile's class: that of the smallest region that contains its centre.

    Tiles in no region are masked. Raises BadInput if a region lies outside `base_level`.
    """
    y_true = np.ma.MaskedArray(np.zeros((grid.row_count, grid.column_count), np.int64), mask=True)
    slide_box = shapely.box(0, 0, base_level.width_px, base_level.height_px)
    # Between equal areas the positive class takes precedence, whatever the order in the file.
    for region in sorted(regions, key=lambda region: (-region.geometry.area, region.y_true)):
        if not slide_box.intersects(region.geometry.envelope):
            raise BadInput("an annotation lies outside the slide; is it from another slide?")
        left, top, right, bottom = region.geometry.bounds
        rows, columns = np.meshgrid(
            _get_tile_indices(top, bottom, grid.stride_px, grid.row_count),
            _get_tile_indices(left, right, grid.stride_px, grid.column_count),
        )
        shapely.prepare(region.geometry)
        is_inside = shapely.intersects_xy(
            region.geometry, (columns + 0.5) * grid.stride_px, (rows + 0.5) * grid.stride_px
        )
        y_true[rows[is_inside], columns[is_inside]] = region.y_true
    return y_true


def _get_tile_indices(
    start_px: float, stop_px: float, stride_px: float, tile_count: int
) -> NDArray[np.int64]:
    """The tiles along one axis that overlap the interval from `start_px` to `stop_px`."""
    first, last = int(start_px / stride_px), int(stop_px / stride_px)
    return np.arange(max(0, first), min(tile_count, last + 1))


def _iter_annotations(document: Any) -> Iterator[tuple[str, BaseGeometry]]:
    """Yield class names and areas from a feature collection, a list of features or one feature."""
    if isinstance(document, dict):
        document = document["features"] if document["type"] == "FeatureCollection" else [document]
    for feature in document:
        properties = feature["properties"] or {}
        # Detections and tiles are a program's predictions, possibly demur's, and not ground truth.
        kind = properties.get("objectType") or properties.get("object_type") or "annotation"
        if kind != "annotation" or feature.get("id") in ("PathDetectionObject", "PathTileObject"):
            raise BadInput("the file holds detections or tiles; export the annotations alone")
        geometry = shapely.from_geojson(json.dumps(feature["geometry"], allow_nan=False))
        area = shapely.union_all(list(map(_repair_polygon, _iter_polygons(geometry))))
        if area.area:
            yield _get_class_name(properties.get("classification")), area


def _iter_polygons(geometry: BaseGeometry) -> Iterator[shapely.Polygon]:
    if isinstance(geometry, shapely.Polygon):
        yield geometry
    for part in getattr(geometry, "geoms", ()):
        yield from _iter_polygons(part)


def _repair_polygon(polygon: shapely.Polygon) -> BaseGeometry:
    """Return the area of a polygon whose rings may intersect themselves or each other."""
    if polygon.is_valid:
        return polygon
    shell = _fill_ring(polygon.exterior)
    inner_areas = [_fill_ring(ring) for ring in polygon.interiors]
    holes = [area for area in inner_areas if shell.intersection(area).area]
    islands = [area for area in inner_areas if not shell.intersection(area).area]
    remainder = shell.difference(shapely.union_all(holes)) if holes else shell
    if shell.area and not remainder.area:
        raise BadInput("an annotation's holes cover its whole outline; redraw it")
    return shapely.union_all([remainder, *islands])


def _fill_ring(ring: shapely.LinearRing) -> BaseGeometry:
    """Return the area that `ring` encloses, however often and in whichever direction it is traced.

    The non-zero winding rule alone would drop an area that is traced once in each direction. A face
    with winding number zero is a hole only if one polygon of non-zero winding surrounds it.
    """
    wound = shapely.make_valid(shapely.Polygon(ring), method="structure", keep_collapsed=False)
    polygons = list(_iter_polygons(wound))
    holes = [shapely.Polygon(hole) for polygon in polygons for hole in polygon.interiors]
    faces = shapely.polygonize(shapely.get_parts(shapely.union_all([ring])))
    enclosed = shapely.union_all(shapely.get_parts(faces))
    if holes:
        enclosed = enclosed.difference(shapely.union_all(holes))
    return shapely.union_all([enclosed, *polygons])


def _get_class_name(classification: Any) -> str:
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification["names"])
    return str(classification or UNCLASSIFIED).strip()
