"""`demur evaluate`: test a certificate on held-out data."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from demur.cli import options
from demur.cli.columns import add_column_options
from demur.cli.scores import read_scores_for_certificate
from demur.cli.state import open_attempt_log

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping


@click.command()
@options.certificate_argument
@options.scores_or_images
@add_column_options
@options.evaluation_subgroups
@options.grouping
@click.option(
    "--level", default="95%", show_default=True, help="The confidence level of the intervals."
)
@options.as_json
def command(
    certificate_path: Path,
    scores: Path | None,
    columns: ColumnMapping,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    subgroups: tuple[str, ...],
    level: str,
    as_json: bool,
    **grouping: Any,
) -> None:
    """Test a certificate on labelled data that was not used for calibration.

    Exit status 1 if the data contradicts a bound.

    \b
    Example:
      demur evaluate certificate.json --scores test.csv --group-by patient_id --subgroup site
    """
    from demur_calibration.certificate import Certificate
    from demur_calibration.evaluation import evaluate
    from demur_calibration.evaluation_data import GroupingOptions, resolve_test_group_column
    from demur_calibration.targets import parse_fraction
    from demur_core.errors import CheckFailed

    certificate, confidence_level = Certificate.load(certificate_path), parse_fraction(level)
    grouping_options = GroupingOptions.from_options(**grouping)
    validate_labels = partial(resolve_test_group_column, certificate, options=grouping_options)
    table, model = read_scores_for_certificate(
        certificate, scores, images, model_directory, device, columns, validate_labels
    )
    evaluation = evaluate(
        certificate,
        table,
        subgroups=subgroups,
        level=confidence_level,
        model=model,
        attempt_log=open_attempt_log(),
        **grouping,
    )
    click.echo(evaluation.model_dump_json(indent=2) if as_json else str(evaluation))
    if evaluation.contradicted:
        raise CheckFailed("the held-out data contradicts the certificate")
