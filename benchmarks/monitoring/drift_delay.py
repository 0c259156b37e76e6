"""Images until the drift test fires under a shift, and until it recovers afterwards.

python -m benchmarks.monitoring.drift_delay

Distances are normal, and a shift moves them by a number of standard deviations. Each run has its
own calibration sample of 1,500 images.
"""

import math

import click
import numpy as np
from scipy import stats

from demur_calibration.monitoring.drift_test import DriftTest
from tests.support.drift_streams import find_alarm_index, fit_uniform_reference, make_observations

_RUN_COUNT = 40
_MAX_IMAGE_COUNT = 3000
_REJECTED_QUANTILE = 0.985


def measure_delays(seed: int, shift: float, group_size: int) -> tuple[float, float]:
    """Return the images, or groups if `group_size` exceeds 1, until the alarm and the recovery."""
    rng = np.random.default_rng(seed)
    test = DriftTest(fit_uniform_reference(rng))
    indices = np.arange(2 * _MAX_IMAGE_COUNT)
    shifts = np.where(indices < _MAX_IMAGE_COUNT, shift, 0)
    groups = indices // group_size if group_size > 1 else None
    observations = make_observations(stats.norm.cdf(rng.normal(shifts)), groups)
    alarm_index = find_alarm_index(test, observations[:_MAX_IMAGE_COUNT])
    if alarm_index is None:
        return math.inf, math.inf
    statuses = [*map(test.observe, observations[_MAX_IMAGE_COUNT:]), False]
    return alarm_index // group_size + 1, statuses.index(False) // group_size + 1


@click.command(help=__doc__)
def main() -> None:
    click.echo("Shift, rejected singly; median (90th percentile) of alarm and recovery delays")
    for shift in (10, 3, 2, 1.5, 1.25, 1):
        cells = [f"{shift} SD", f"{stats.norm.sf(stats.norm.ppf(_REJECTED_QUANTILE) - shift):.0%}"]
        for group_size in (1, 20):
            delays = [measure_delays(seed, shift, group_size) for seed in range(_RUN_COUNT)]
            quantiles = np.quantile(delays, [0.5, 0.9], axis=0, method="higher").T
            cells += [f"{median:,.0f} ({high:,.0f})" for median, high in quantiles]
        click.echo(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
