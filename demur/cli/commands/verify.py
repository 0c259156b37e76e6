"""`demur verify`: check that a certificate is unchanged and follows from its data."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from demur.cli import options
from demur.cli.columns import add_column_options
from demur.cli.scores import read_scores

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping


@click.command()
@click.argument(
    "certificate_path",
    metavar="[CERTIFICATE]",
    required=False,
    type=options.EXISTING_FILE,
)
@options.scores_or_images
@add_column_options
@options.as_json
def command(
    certificate_path: Path | None,
    scores: Path | None,
    columns: ColumnMapping,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    as_json: bool,
) -> None:
    """Recompute a certificate from its data. Exit status 1 if anything differs.

    With no data, only its id is checked against its content. With no arguments, the bundled
    certificate is recomputed.

    \b
    Example:
      demur verify cert.json --scores scores.csv
    """
    from demur_calibration.verification import load_verified_certificate, verify_certificate
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, CERTIFICATE_FILE

    if not certificate_path:
        directory = model_directory or BUNDLED_MODEL_DIRECTORY
        certificate_path = directory / CERTIFICATE_FILE
        scores = scores if scores or images else directory / "scores.csv"
    certificate = load_verified_certificate(certificate_path)
    recomputed = bool(scores or images)
    if recomputed:
        verify_certificate(
            certificate,
            *read_scores(
                scores,
                images,
                model_directory,
                device,
                columns,
                certificate.labels,
                ood_check=certificate.ood_check,
            ),
        )
    if as_json:
        click.echo(json.dumps({"id": certificate.id, "recomputed": recomputed}))
    elif recomputed:
        click.echo(
            f"Certificate {certificate.id} matches its id, and its policies follow from these "
            "data. To verify the fields that data cannot confirm, such as `population`, compare "
            "the id with the one on record."
        )
    else:
        click.echo(
            f"Certificate {certificate.id} matches its id. It was not recomputed: "
            "give --scores or --images for that."
        )
