"""False alarms of the drift test on adversarial streams, beside twins that are broken on purpose.

python -m benchmarks.monitoring.drift_false_alarms [--runs 100] [--images 100000]
"""

import click

from demur_calibration.monitoring.drift_test import RUN_IMAGE_COUNT
from tests.support.drift_streams import SCENARIOS, count_alarms


@click.command(help=__doc__)
@click.option("--runs", "run_count", default=100)
@click.option("--images", "image_count", default=RUN_IMAGE_COUNT)
def main(run_count: int, image_count: int) -> None:
    click.echo(f"| Stream | Alarms in {run_count} runs | Twin |\n| --- | --- | --- |")
    for scenario in SCENARIOS:
        counts = [count_alarms(scenario, run_count, image_count, flag) for flag in (False, True)]
        click.echo(f"| {scenario.__doc__} | {counts[0]} | {counts[1]} |")


if __name__ == "__main__":
    main()
