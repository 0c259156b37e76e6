"""Which page of a TIFF is the image, and its stated scale and depth, for tiles and slides alike.

OME-XML is read with `xml2dict`, not through `TiffFile.series`: that opens the other files that
the XML names, and allocates for as many planes as it declares.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from tifffile import RESUNIT, TiffFile, TiffPage, xml2dict
from tifffile.tifffile import svs_description_metadata

from demur_core.errors import CorruptImageError
from demur_scoring.images.pixel_format import require_one_frame
from demur_scoring.images.pixel_spacing import (
    UM_PER_INCH,
    convert_density_to_spacing,
    get_isotropic_spacing,
)

_UM_PER_RESOLUTION_UNIT: dict[int, int] = {
    RESUNIT.INCH: UM_PER_INCH,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1_000,
    RESUNIT.MICROMETER: 1,
}
# The micro sign and the Greek mu are different characters.
_MICROMETRE_NAMES = ("\u00b5m", "\u03bcm", "um", "micron", "microns")
_UM_PER_OME_UNIT = {"nm": 1e-3, "mm": 1e3, "cm": 1e4, "m": 1e6} | dict.fromkeys(
    _MICROMETRE_NAMES, 1.0
)
_ASSOCIATED_IMAGE_NAME = re.compile(
    r"(?i)(?<![a-z])(label|macro|overview|thumbnail|preview)([ _]?image)?\W*$"
)
_FIELD_OF_VIEW_TOLERANCE = 0.02
_MAX_PYRAMID_LEVELS = 16


@dataclass(frozen=True, eq=False)
class TiffImage:
    """The full-resolution page of a file's one image, and what the file states about it."""

    page: TiffPage
    spacing_um_px: float | None
    bit_depth: int
    """The stated number of significant bits, which the samples may contradict."""
    ome_page_indices: frozenset[int] = frozenset()
    """The pages that belong to OME series: the image, and those that are ignored."""
    copy_candidates: tuple[TiffImage, ...] = ()
    """The other OME series whose geometry is that of a reduced copy of the image."""


@dataclass(frozen=True, eq=False)
class _OmeSeries:
    name: str
    page_index: int
    page: TiffPage
    pixels: dict[str, Any]
    """The attributes and children of the Pixels element."""

    @property
    def bit_depth(self) -> int:
        return _get_bit_depth(self.page, self.pixels.get("SignificantBits"))

    def get_pixel_size_um(self, axis: str) -> float:
        """Return the PhysicalSize of the axis X or Y, or 0 if none is stated."""
        unit = self.pixels.get(f"PhysicalSize{axis}Unit", "µm")
        size = _parse_decimal(self.pixels.get(f"PhysicalSize{axis}", 0))
        return size * _UM_PER_OME_UNIT.get(unit, 0)


def select_image(file: TiffFile) -> TiffImage:
    """Return the scanned series of an OME-TIFF, or the first page of any other TIFF.

    No pixels are read: the caller must check its `copy_candidates` with `verify_reduced_copies`.

    Raises:
        UnsupportedImageError: The OME-XML describes several scans, planes or channels, or the
            pixels are not square.
    """
    all_series = _list_ome_series(file)
    if not all_series:
        page = file.pages.first
        return TiffImage(page, _get_page_spacing(page), _get_bit_depth(page, None))
    scans = [series for series in all_series if not is_associated_image_name(series.name)]
    scan = max(scans or all_series, key=lambda series: series.page.size)
    others = [series for series in scans if series is not scan]
    if len(others) > _MAX_PYRAMID_LEVELS or not all(_has_copy_geometry(s, scan) for s in others):
        require_one_frame(len(scans))
    sample_count = math.prod(int(scan.pixels.get(f"Size{axis}", 1)) for axis in "ZCT")
    require_one_frame(sample_count // scan.page.samplesperpixel)
    spacing_um_px = get_isotropic_spacing(scan.get_pixel_size_um("X"), scan.get_pixel_size_um("Y"))
    return TiffImage(
        scan.page,
        spacing_um_px or _get_page_spacing(scan.page),
        scan.bit_depth,
        frozenset(series.page_index for series in all_series),
        tuple(TiffImage(series.page, None, series.bit_depth) for series in others),
    )


def is_associated_image_name(name: str) -> bool:
    """Whether a series' or page's name marks a label or an overview photograph."""
    return _ASSOCIATED_IMAGE_NAME.search(name[-100:]) is not None


def is_reduced_size(size_px: tuple[int, int], base_size_px: tuple[int, int]) -> bool:
    """Whether a (width, height) is smaller than `base_size_px`, with its shape up to rounding."""
    (width_px, height_px), (base_width_px, base_height_px) = size_px, base_size_px
    aspect_ratio = base_height_px / base_width_px
    return width_px < base_width_px and abs(height_px - width_px * aspect_ratio) <= 1 + aspect_ratio


def get_page_size(page: TiffPage) -> tuple[int, int]:
    """Return a page's width and height."""
    return page.imagewidth, page.imagelength


def _list_ome_series(file: TiffFile) -> list[_OmeSeries]:
    """The Image elements whose pixels are in this file."""
    if not file.ome_metadata:
        return []
    root = xml2dict(file.ome_metadata, sep="")["OME"] or {}
    all_series = []
    for image_index, image in enumerate(_list_elements(root.get("Image"))):
        first_plane = next(iter(_list_elements(image["Pixels"].get("TiffData"))), {})
        file_uuid = first_plane.get("UUID")
        file_uuid = file_uuid.get("value") if isinstance(file_uuid, dict) else file_uuid
        if file_uuid and root.get("UUID", file_uuid) != file_uuid:
            continue
        page_index = int(first_plane.get("IFD", image_index))
        if not 0 <= page_index < len(file.pages):
            raise CorruptImageError("the OME-TIFF is truncated: the pixels of a series are missing")
        page = file.pages[page_index].aspage()
        all_series.append(_OmeSeries(str(image.get("Name", "")), page_index, page, image["Pixels"]))
    return all_series


def _list_elements(elements: Any) -> list[dict[str, Any]]:
    """xml2dict returns one child as a dict, several as a list, and an empty one as None."""
    return [item for item in (elements if isinstance(elements, list) else [elements]) if item]


def _has_copy_geometry(series: _OmeSeries, scan: _OmeSeries) -> bool:
    if not is_reduced_size(get_page_size(series.page), get_page_size(scan.page)):
        return False
    pixel_um, scan_pixel_um = series.get_pixel_size_um("X"), scan.get_pixel_size_um("X")
    return not (pixel_um and scan_pixel_um) or math.isclose(
        pixel_um * series.page.imagewidth,
        scan_pixel_um * scan.page.imagewidth,
        rel_tol=_FIELD_OF_VIEW_TOLERANCE,
        abs_tol=pixel_um,
    )


def _get_page_spacing(page: TiffPage) -> float | None:
    """The µm/px in an Aperio or ImageJ description, or else in the resolution tags."""
    # Other vendors and converters copy Aperio's fields under a header that tifffile would reject.
    mpp = _parse_decimal(svs_description_metadata(f"Aperio {page.description}").get("MPP", 0))
    if spacing_um_px := get_isotropic_spacing(mpp, mpp):
        return spacing_um_px
    unit = (page.parent.imagej_metadata or {}).get("unit") if page.is_imagej else None
    unit_um = 1 if unit in _MICROMETRE_NAMES else _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit)
    return convert_density_to_spacing(*page.resolution, unit_um) if unit_um else None


def _parse_decimal(value: object) -> float:
    """Scanners write numbers in their computer's locale. Text that is no number gives 0."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return 0.0


def _get_bit_depth(page: TiffPage, significant_bits: object) -> int:
    """Cameras put 8 to 15 bits in 16, and state it as SignificantBits or MaxSampleValue."""
    max_sample_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    for bit_depth in range(8, min(page.bitspersample, 16)):
        if significant_bits == bit_depth or max_sample_value == 2**bit_depth - 1:
            return bit_depth
    return int(page.bitspersample)
