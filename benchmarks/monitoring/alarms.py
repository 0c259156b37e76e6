"""The monitor's false alarm rate and detection delay, by simulation.

python -m benchmarks.monitoring.alarms [--runs 100] [--units 1000]
"""

import statistics
from dataclasses import replace
from random import Random

import click

from demur_calibration.monitoring.sequential_test import DEFAULT_LEVEL, Monitor
from tests.support import audit_streams
from tests.support.audit_streams import (
    BOTH_BOUNDS,
    FNR,
    FPR,
    SCENARIOS,
    Scenario,
    count_units_until_alarm,
    make_policy,
)

HIGH_LEVEL = 0.1
LONG_RUN_UNITS = 10_000
BY_IMAGE, BY_SLIDE = make_policy(BOTH_BOUNDS), make_policy(BOTH_BOUNDS, "slide")
SHIFTS = {
    "single images": (BY_IMAGE, audit_streams.generate_images),
    "groups of one": (BY_IMAGE, audit_streams.generate_groups_of_one),
    "slides, bounds on images": (BY_IMAGE, audit_streams.generate_slides),
    "slides, bounds on slides": (BY_SLIDE, audit_streams.generate_slides),
}
# The policy is true of all traffic, but meets neither condition of the theorem.
OUTSIDE_THEOREM = {
    "rare large slides, audit_rate=1": replace(SCENARIOS["rare large slides"][0], audit_rate=1),
    "missed single images, rare 2,000-tile slides": Scenario(
        BY_IMAGE, lambda random: audit_streams.generate_missed_singles(random, 2000), 0.02
    ),
    "late images, 200 units after the window": replace(SCENARIOS["late images"][0], late_delay=400),
}


def measure_delay(policy, generate, unit_count_before: int, random: Random) -> int:
    """Rates are half their bounds for `unit_count_before` units; then the FNR is twice its own."""
    monitor = Monitor(policy)
    if unit_count_before:
        count_units_until_alarm(monitor, generate(random, FNR / 2, FPR / 2), unit_count_before)
    return count_units_until_alarm(monitor, generate(random, 2 * FNR, FPR / 2), 10**7)


@click.command(help=__doc__)
@click.option("--runs", "run_count", default=100, show_default=True)
@click.option("--units", "unit_count", default=1000, show_default=True)
def main(run_count: int, unit_count: int) -> None:
    click.echo(f"Alarms in {run_count} runs")
    for name, (scenario, twin) in SCENARIOS.items():
        # A low audit rate makes each sampled unit cost many simulated ones.
        count = unit_count * 3 // 10 if scenario.audit_rate < 0.1 else unit_count
        settings = ((scenario, DEFAULT_LEVEL), (scenario, HIGH_LEVEL), (twin, DEFAULT_LEVEL))
        low, high, broken = (s.count_alarms(level, run_count, count) for s, level in settings)
        click.echo(
            f"  {name}, {count:,} units, {scenario.measure_tested_fraction(count):.0%} tested: "
            f"{low} at {DEFAULT_LEVEL}, {high} at {HIGH_LEVEL}, twin {broken}"
        )
    for name, scenario in OUTSIDE_THEOREM.items():
        alarm_count = scenario.count_alarms(DEFAULT_LEVEL, run_count, unit_count // 5)
        click.echo(f"  {name}, {unit_count // 5:,} units: {alarm_count} at {DEFAULT_LEVEL}")
    seeds = range(run_count // 2)
    click.echo(f"Sampled units until the alarm, in {len(seeds)} runs: median, 90th percentile")
    for name, (policy, generate) in SHIFTS.items():
        for before in (0, LONG_RUN_UNITS):
            delays = [measure_delay(policy, generate, before, Random(seed)) for seed in seeds]
            deciles = statistics.quantiles(delays, n=10)
            click.echo(f"  {name}, after {before:,}: {deciles[4]:.0f}, {deciles[8]:.0f}")


if __name__ == "__main__":
    main()
