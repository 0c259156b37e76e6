"""`demur quantize`: convert a model to int8 or fp16, and certify the new model."""

from pathlib import Path
from typing import Any

import click

from demur.cli import options
from demur.cli.progress import print_status, show_progress
from demur.cli.state import open_attempt_log
from demur_core.extras import require_extra


@click.command()
@options.model
@options.images
@click.option(
    "--tuning-images",
    type=options.EXISTING_PATH,
    help="Labelled images for int8 range estimation, such as the training images.  "
    "[default: a tenth of --images, which is then not calibrated on]",
)
@click.option(
    "--precision",
    type=click.Choice(["int8", "fp16"]),
    default="int8",
    show_default=True,
    help="int8 is for a CPU. fp16 is for a GPU, and is converted on the kind that will serve it.",
)
@options.output_directory
@options.calibration
@options.as_json
def command(
    model_directory: Path | None,
    images: Path,
    tuning_images: Path | None,
    precision: str,
    output_directory: Path,
    as_json: bool,
    **calibration_options: Any,
) -> None:
    """Convert a model to a lower precision, and certify it on held-out images.

    Needs the extra `torch`.

    \b
    Example:
      demur quantize --model model --images held-out.csv --unit image --target "fnr<=5%" --out int8
    """
    if tuning_images and precision != "int8":
        raise click.UsageError("--tuning-images is only for int8")
    require_extra("torch")
    from demur_calibration.options import CalibrationOptions
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
    from demur_service.pipelines.new_model import NewModelPipeline

    parsed_options = CalibrationOptions.from_options(**calibration_options)
    source_model = Model.load(model_directory or BUNDLED_MODEL_DIRECTORY)
    pipeline = NewModelPipeline(output_directory, open_attempt_log(), print_status, show_progress)
    certificate = pipeline.quantize_and_certify(
        source_model, images, precision, parsed_options, tuning_images
    )
    click.echo(certificate.to_json().rstrip() if as_json else str(certificate))
