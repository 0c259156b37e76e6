"""`demur score`: labelled images to a score table."""

from pathlib import Path

import click

from demur.cli import options
from demur.cli.progress import print_status, show_progress
from demur.cli.reasons import print_rejection_counts, print_resumed_count


@click.command()
@options.images
@options.model
@click.option(
    "--certificate",
    "certificate_path",
    type=options.EXISTING_FILE,
    help="Apply this certificate's out-of-distribution check.  [default: the model's checks]",
)
@options.device
@click.option(
    "--out",
    "output_path",
    type=options.OUTPUT_FILE,
    required=True,
    help="The score table to write: .csv, .tsv, .xlsx or .parquet.",
)
def command(
    images: Path,
    model_directory: Path | None,
    certificate_path: Path | None,
    device: str,
    output_path: Path,
) -> None:
    """Score labelled images, for `demur calibrate` or `demur evaluate`.

    After an interruption, the same command resumes.

    \b
    Example:
      demur score --images samples --out scores.csv
    """
    from demur.bulk.scoring import run_scoring

    with show_progress("Scoring") as on_progress:
        table, resumed_count = run_scoring(
            images, model_directory, certificate_path, device, output_path, on_progress=on_progress
        )
    print_resumed_count(resumed_count)
    print_status(f"Wrote {len(table):,} scores to {output_path}")
    print_rejection_counts(table.reason_counts, len(table))
