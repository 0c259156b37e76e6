"""Pixel spacing in µm/px from a file's resolution fields."""

import math

from demur_core.errors import UnsupportedImageError

UM_PER_INCH = 25_400
# Screens and printers go up to 2,400 dpi (10.6 µm/px); a 1× objective is already finer.
MAX_MICROSCOPE_UM_PX = 10.5
_ANISOTROPY_TOLERANCE = 0.05


def get_isotropic_spacing(x_um_px: float, y_um_px: float) -> float | None:
    """Return the mean spacing of both axes, or None unless both are positive and finite.

    Raises UnsupportedImageError if the pixels are not square.
    """
    if not (0 < x_um_px < math.inf and 0 < y_um_px < math.inf):
        return None
    if not math.isclose(x_um_px, y_um_px, rel_tol=_ANISOTROPY_TOLERANCE):
        raise UnsupportedImageError(
            f"the pixels are not square ({x_um_px:.3g} × {y_um_px:.3g} µm); resample the image"
        )
    return (x_um_px + y_um_px) / 2


def convert_density_to_spacing(
    x_per_unit: float, y_per_unit: float, unit_um: float
) -> float | None:
    """Convert pixels per unit of `unit_um` µm to µm/px.

    Returns None for the density of a screen or printer. Raises as `get_isotropic_spacing` does.
    """
    if not all(density * MAX_MICROSCOPE_UM_PX > unit_um for density in (x_per_unit, y_per_unit)):
        return None
    return get_isotropic_spacing(unit_um / x_per_unit, unit_um / y_per_unit)
