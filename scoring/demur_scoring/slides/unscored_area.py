"""How much of a slide was not scored, and how much of that appears to be tissue."""

from dataclasses import dataclass
from typing import Any

from demur_scoring.slides.readers.base import PyramidLevel
from demur_scoring.slides.tiling import TileGrid
from demur_scoring.slides.tissue_detection import TissueDetection

_MM2_PER_UM2 = 1e-6
_DECIMALS = 6


@dataclass(frozen=True)
class SlideAreas:
    """Areas in mm². The first three partition the slide; the last two are estimates."""

    scored: float
    partial_tiles: float
    """The strips at the right and bottom edges that are narrower than a tile."""
    no_tissue_detected: float
    partial_tile_tissue: float
    """The stained part of `partial_tiles`."""
    pale_tissue: float
    """The tiles in `no_tissue_detected` that are slightly darker than glass."""

    @property
    def not_scored(self) -> float:
        return self.partial_tiles + self.no_tissue_detected

    @property
    def total(self) -> float:
        return self.scored + self.not_scored

    def to_summary(self) -> dict[str, Any]:
        """Return the `area_mm2` and `unscored_tissue_mm2` objects of summary.json."""
        names = "total", "scored", "not_scored", "partial_tiles", "no_tissue_detected"
        return {
            "area_mm2": {name: round(getattr(self, name), _DECIMALS) for name in names},
            "unscored_tissue_mm2": {
                "partial_tiles": round(self.partial_tile_tissue, _DECIMALS),
                "pale": round(self.pale_tissue, _DECIMALS),
            },
        }

    def format_notes(self) -> list[str]:
        """Return the areas as sentences, each short enough for one line of the overlay."""
        return [
            f"Not scored: {_format_area(self.not_scored)} of {_format_area(self.total)} mm² "
            "(glass, very pale tissue, partial tiles at the edges).",
            f"Estimated tissue not scored: {_format_area(self.partial_tile_tissue)} mm² in "
            f"partial tiles, {_format_area(self.pale_tissue)} mm² too pale.",
        ]


def compute_areas(level: PyramidLevel, grid: TileGrid, tissue: TissueDetection) -> SlideAreas:
    """Compute the areas of a slide whose `grid` lies on `level`."""
    pixel_mm2 = grid.spacing_um_px**2 * _MM2_PER_UM2
    tile_mm2 = grid.side_px**2 * pixel_mm2
    scored_count = int(tissue.mask.sum())
    partial_pixel_count = level.width_px * level.height_px - tissue.mask.size * grid.side_px**2
    return SlideAreas(
        scored=scored_count * tile_mm2,
        partial_tiles=partial_pixel_count * pixel_mm2,
        no_tissue_detected=(tissue.mask.size - scored_count) * tile_mm2,
        partial_tile_tissue=tissue.edge_tissue_tiles * tile_mm2,
        pale_tissue=tissue.pale_tile_count * tile_mm2,
    )


def _format_area(area_mm2: float) -> str:
    return f"{area_mm2:,.0f}" if area_mm2 >= 100 else f"{round(area_mm2, 4):.3g}"
