"""The results of an exploration. Serving workers import these, so keep the imports light."""

from demur_core.base_model import FrozenModel


class Forecast(FrozenModel):
    """The expected result of calibrating for one set of targets on the remaining rows."""

    levels: dict[str, float]
    """Each target's level, by metric name."""
    is_asked: bool
    """Whether these are the requested targets."""
    certified: int
    """The number of simulated calibrations that gave a certificate."""
    coverage: float | None
    """The mean coverage of those calibrations."""


class Exploration(FrozenModel):
    """The forecasts from a pilot split, and the rows that remain for calibration."""

    pilot_cases: int
    other_cases: int
    trials: int
    """The number of simulated calibrations for each forecast."""
    forecasts: list[Forecast]
    other_table: str
    """The rows outside the pilot, as CSV. Calibrate on these only."""
