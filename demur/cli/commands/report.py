"""`demur report`: a certificate as one HTML page."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from demur.cli import options
from demur.cli.columns import add_column_options
from demur.cli.progress import print_status
from demur.cli.scores import read_scores_for_certificate
from demur.cli.state import open_attempt_log

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping


@click.command()
@options.certificate_argument
@options.scores_or_images
@add_column_options
@click.option(
    "--test",
    type=options.EXISTING_FILE,
    help="A score table of held-out data, to show beside the calibration data.",
)
@options.evaluation_subgroups
@options.grouping
@click.option("--policy", metavar="NAME", help="Show only this policy.")
@click.option(
    "--trade-off",
    type=options.CommaSeparated("METRIC,METRIC", click.STRING),
    help="The two metrics to plot against each other.  [default: the policy's own]",
)
@click.option(
    "--out", "output_path", type=options.OUTPUT_FILE, required=True, help="The HTML file to write."
)
def command(
    certificate_path: Path,
    scores: Path | None,
    columns: ColumnMapping,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    test: Path | None,
    subgroups: tuple[str, ...],
    policy: str | None,
    trade_off: tuple[str, str] | None,
    output_path: Path,
    **grouping: Any,
) -> None:
    """Write one self-contained HTML page: the guarantee, its limits and its evidence.

    The charts need --scores or --images: either the calibration data or held-out data.

    \b
    Example:
      demur report certificate.json --scores calibration.csv --test test.csv --out report.html
    """
    from demur_calibration.certificate import Certificate
    from demur_calibration.reporting.html import render_report

    if output_path.exists() and any(
        output_path.samefile(p) for p in (certificate_path, scores, images, test) if p
    ):
        raise click.UsageError("--out must not be one of the inputs")
    certificate = Certificate.load(certificate_path)
    datasets = [
        read_scores_for_certificate(
            certificate, scores_path, images_path, model_directory, device, columns
        )
        for scores_path, images_path in [(scores, images), (test, None)]
        if scores_path or images_path
    ]
    page = render_report(
        certificate,
        [table for table, _ in datasets],
        policy=policy,
        subgroups=subgroups,
        trade_off=trade_off,
        model=datasets[-1].model if datasets else None,
        attempt_log=open_attempt_log(),
        **grouping,
    )
    output_path.parent.mkdir(parents=True, exist_ok=True)
    output_path.write_text(page, encoding="utf-8")
    print_status(f"Wrote {output_path}")
