"""`demur plan`: the sample size that a calibration needs."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from demur.cli import options
from demur.cli.columns import add_column_options

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping


@click.command()
@options.target
@click.option(
    "--scores",
    type=options.EXISTING_FILE,
    help="A pilot score table. Exclude its rows from the calibration.",
)
@add_column_options
@click.option(
    "--labels", type=options.LABELS, help="The pilot's class names, if it does not use 0 and 1."
)
@click.option("--accuracy", metavar="FRACTION", help="With no pilot: assumed, for both classes.")
@click.option("--sensitivity", metavar="FRACTION", help="Assumed, at full coverage.")
@click.option("--specificity", metavar="FRACTION", help="Assumed, at full coverage.")
@click.option(
    "--positive-share",
    metavar="FRACTION",
    help="The fraction of positives in the sample.  [default: 0.5]",
)
@click.option("--cases-per-patient", type=int, help="Assumed images per patient.  [default: 1]")
@click.option("--correlation", type=float, help="Within a patient, assumed.  [default: 0.3]")
@options.delta
@options.method
@options.kind
@options.group_by
@options.unit
@options.subgroup
@options.strictest_site
@options.prevalence
@options.seed
@options.as_json
def command(
    target: tuple[str, ...],
    scores: Path | None,
    columns: ColumnMapping,
    labels: tuple[str, str] | None,
    as_json: bool,
    **assumptions: Any,
) -> None:
    """Estimate the sample size that certifies the targets with 80% and 90% probability.

    \b
    Example:
      demur plan --accuracy 95% --positive-share 30% --target "fnr<=2%"
    """
    from tqdm import tqdm

    from demur_calibration.planning.sample_size import plan
    from demur_calibration.tables.score_table import to_score_table

    pilot = to_score_table(scores, labels, columns) if scores else None
    with tqdm(desc="Simulating", unit=" calibrations", leave=False, disable=None) as bar:
        estimate = plan(target, pilot, on_trial=bar.update, **assumptions)
    click.echo(estimate.model_dump_json(indent=2) if as_json else str(estimate))
