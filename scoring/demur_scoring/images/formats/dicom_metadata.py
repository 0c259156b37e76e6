"""The scale, shape and colour profile that a DICOM header states, for tiles and slides alike."""

import math

from pydicom import Dataset

from demur_core.errors import CorruptImageError
from demur_scoring.images.pixel_spacing import UM_PER_INCH, get_isotropic_spacing

# What converters write when they know no scale: 1 mm, or a screen's resolution.
_PLACEHOLDERS_UM_PX = (1000, UM_PER_INCH / 72, UM_PER_INCH / 96)


def get_functional_group(dataset: Dataset, keyword: str) -> Dataset:
    """Return the first frame's item of the sequence `keyword`, or `dataset` if it has none.

    Enhanced images keep in a functional group what others keep at the top level.
    """
    for groups in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if dataset.get(groups) and (items := dataset[groups][0].get(keyword)):
            item: Dataset = items[0]
            return item
    return dataset


def get_dicom_spacing(dataset: Dataset) -> float | None:
    """Return the µm/px of PixelSpacing, or None. Non-square pixels raise UnsupportedImageError."""
    spacing_mm = get_functional_group(dataset, "PixelMeasuresSequence").get("PixelSpacing")
    if not spacing_mm:
        return None
    spacing_um_px = get_isotropic_spacing(1000 * float(spacing_mm[1]), 1000 * float(spacing_mm[0]))
    is_placeholder = any(
        math.isclose(spacing_um_px or 0, placeholder, rel_tol=2e-3)
        for placeholder in _PLACEHOLDERS_UM_PX
    )
    return None if is_placeholder else spacing_um_px


def get_pixel_aspect_ratio(dataset: Dataset) -> float:
    """Return a pixel's height over its width. PixelSpacing overrides PixelAspectRatio."""
    ratio = dataset.get("PixelAspectRatio")
    if not ratio or not all(ratio) or get_dicom_spacing(dataset) is not None:
        return 1.0
    if min(ratio) < 0:
        raise CorruptImageError("the DICOM image's PixelAspectRatio is negative")
    return float(ratio[0]) / float(ratio[1])


def get_display_size(dataset: Dataset) -> tuple[int, int]:
    """Return the width and height of a single-frame image, enlarged to have square pixels."""
    width_px = min(dataset.Columns, dataset.get("TotalPixelMatrixColumns") or dataset.Columns)
    height_px = min(dataset.Rows, dataset.get("TotalPixelMatrixRows") or dataset.Rows)
    ratio = get_pixel_aspect_ratio(dataset)
    return round(width_px / min(ratio, 1)), round(height_px * max(ratio, 1))


def get_icc_profile(dataset: Dataset) -> bytes | None:
    """Return the ICC profile of the optical path, or else the top-level one."""
    optical_path = (dataset.get("OpticalPathSequence") or [dataset])[0]
    return optical_path.get("ICCProfile") or dataset.get("ICCProfile") or None
