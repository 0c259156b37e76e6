"""`demur predict`: decisions on image files, locally or from a service."""

import json
import sys
import textwrap
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import click

from demur.cli import options
from demur.cli.progress import print_status, show_progress
from demur.cli.reasons import print_reason_counts, print_resumed_count

if TYPE_CHECKING:
    from demur.bulk.prediction import Prediction, PredictionSummary
    from demur.bulk.predictors import Outcome


@click.command()
@click.argument(
    "images", metavar="IMAGE_OR_DIRECTORY...", nargs=-1, required=True, type=options.EXISTING_PATH
)
@click.option("--url", help="Send the images to this service, with the key in DEMUR_KEY.")
@click.option(
    "--deployment", metavar="NAME", help="With --url: the deployment. A bound key needs none."
)
@options.model
@click.option(
    "--certificate",
    "certificate_path",
    type=options.EXISTING_FILE,
    help="[default: certificate.json in the model directory]",
)
@click.option("--policy", help="The certificate's policy to decide by.")
@options.device
@click.option(
    "--out",
    "output_path",
    type=options.OUTPUT_FILE,
    help="Write path,decision,confidence,reason to a .csv, .tsv, .xlsx or .parquet table.",
)
@options.as_json
def command(
    images: tuple[Path, ...],
    url: str | None,
    deployment: str | None,
    model_directory: Path | None,
    certificate_path: Path | None,
    policy: str | None,
    device: str,
    output_path: Path | None,
    as_json: bool,
) -> None:
    """Predict a label for each image, or abstain.

    Directories are searched to any depth. With --out, the same command resumes after an
    interruption.

    \b
    Example:
      demur predict samples --out decisions.csv
    """
    from demur.bulk.inputs import check_output_path, list_inputs
    from demur.bulk.prediction import run_prediction
    from demur.bulk.predictors import open_predictor
    from demur_calibration.reporting.text import DRIFT_WARNING, format_guarantee
    from demur_core.errors import BadInput
    from demur_core.score import UNREADABLE

    inputs = list_inputs(images)
    check_output_path(output_path, list_inputs([certificate_path] if certificate_path else []))
    printer = _ResultPrinter(as_json, is_enabled=as_json or not output_path)
    hides_progress = printer.is_enabled and sys.stdout.isatty()
    with (
        open_predictor(
            model_directory, certificate_path, policy, device, url, deployment
        ) as predictor,
        nullcontext() if hides_progress else show_progress("Predicting") as on_progress,
    ):
        summary = run_prediction(inputs, predictor, output_path, printer.print_result, on_progress)
    if as_json:
        click.echo("\n  ]\n}")
    else:
        for guarantee in summary.guarantees.values():
            separator = "" if output_path else "\n"
            click.echo(separator + format_guarantee(guarantee, predictor.labels))
    _print_summary(summary, output_path)
    if predictor.is_drifted:
        print_status(DRIFT_WARNING)
    if failure_count := summary.reason_counts[UNREADABLE]:
        image_count = summary.decision_counts.total()
        raise BadInput(f"{failure_count} of {image_count} images could not be read")


class _ResultPrinter:
    """Prints each result as it arrives, so that none is kept in memory."""

    def __init__(self, as_json: bool, is_enabled: bool) -> None:
        self.is_enabled, self._as_json = is_enabled, as_json
        self._json_prefix = '{\n  "results": [\n'

    def print_result(self, prediction: Prediction, outcome: Outcome) -> None:
        if self._as_json:
            row = json.dumps({"path": prediction.path} | outcome.model_dump(mode="json"), indent=2)
            click.echo(self._json_prefix + textwrap.indent(row, "    "), nl=False)
            self._json_prefix = ",\n"
        elif self.is_enabled:
            text = f"error: {prediction.error}" if prediction.error else outcome
            click.echo(f"{prediction.path}: {text}")


def _print_summary(summary: PredictionSummary, output_path: Path | None) -> None:
    counts = summary.decision_counts
    print_resumed_count(summary.resumed_count)
    if output_path:
        totals = ", ".join(f"{count:,} {decision}" for decision, count in counts.most_common())
        print_status(f"Wrote {counts.total():,} decisions to {output_path}: {totals}")
    print_reason_counts("got no label", summary.reason_counts, counts.total())
