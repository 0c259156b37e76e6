"""`demur calibrate`: labelled scores or images to a certificate."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from demur.cli import options
from demur.cli.columns import add_column_options
from demur.cli.progress import print_status
from demur.cli.scores import read_calibration_scores
from demur.cli.state import open_attempt_log

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping


@click.command()
@options.scores_or_images
@add_column_options
@options.calibration
@options.strictest_site
@options.kind
@click.option("--labels", type=options.LABELS, help="The class names, if no model states them.")
@click.option(
    "--certificate",
    "certificate_path",
    type=options.EXISTING_FILE,
    help="The certificate whose out-of-distribution check scored --scores, to keep that check.",
)
@click.option(
    "--out",
    "output_path",
    type=options.OUTPUT_FILE,
    required=True,
    help="The certificate to write.",
)
@options.as_json
def command(
    scores: Path | None,
    columns: ColumnMapping,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    labels: tuple[str, str] | None,
    certificate_path: Path | None,
    output_path: Path,
    as_json: bool,
    **calibration_options: Any,
) -> None:
    """Certify error rates on held-out data, and report the abstention rate.

    Metrics: risk, fp, fn, fpr, fnr, miss (with <=); ppv, npv, sensitivity, specificity, coverage
    (with >=). Exit status 3 if the targets cannot be certified.

    \b
    Example:
      demur calibrate --scores scores.csv --group-by patient_id --target "fnr<=2%" --out cert.json
    """
    from demur_calibration.options import CalibrationOptions
    from demur_service.pipelines.calibration import calibrate_model_scores

    parsed_options = CalibrationOptions.from_options(**calibration_options)
    labelled_scores = read_calibration_scores(
        scores, images, model_directory, device, labels, parsed_options, certificate_path, columns
    )
    certificate = calibrate_model_scores(
        labelled_scores, parsed_options, open_attempt_log(), labels
    )
    certificate.save(output_path)
    click.echo(certificate.to_json().rstrip() if as_json else str(certificate))
    print_status(f"Wrote {output_path}")
