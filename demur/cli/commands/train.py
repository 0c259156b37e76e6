"""`demur train`: labelled images to a trained, certified and evaluated model."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from demur.cli import options
from demur.cli.progress import print_status, show_progress
from demur.cli.state import open_attempt_log
from demur_core.errors import BadInput, CheckFailed, translate_validation_error
from demur_core.extras import require_extra
from demur_core.score import ConfidenceKindName

if TYPE_CHECKING:
    from demur_scoring.training.config import TrainingConfig


@click.command()
@options.images
@click.option(
    "--labels", type=options.LABELS, help="Needed unless they are 0 and 1, no and yes or the like."
)
@options.output_directory
@click.option(
    "--architecture",
    default="small-cnn",
    show_default=True,
    help="small-cnn, resnet18, torchvision/NAME or timm/NAME. With --freeze-backbone: timm/NAME, "
    "hf:ORG/NAME or a Hugging Face model directory.",
)
@options.architecture_arguments
@click.option(
    "--freeze-backbone",
    "frozen_backbone",
    is_flag=True,
    help="Fit only a linear head, on embeddings that are computed once.",
)
@options.pooling
@options.cut_after
@click.option("--pretrained", is_flag=True, help="Download and fine-tune the library's weights.")
@click.option(
    "--confidence", type=click.Choice(get_args(ConfidenceKindName)), help="[default: softmax]"
)
@click.option("--size", "size_px", type=int, help="The input's side.  [default: the images' own]")
@options.spacing
@options.icc
@click.option(
    "--greyscale",
    is_flag=True,
    help="Train on one channel.  [default: for greyscale images of over 8 bits]",
)
@options.bit_depth
@click.option("--epochs", type=int, help="[default: 10]")
@click.option("--learning-rate", type=float, help="[default: 0.0001]")
@click.option("--batch-size", type=int, help="[default: 32]")
@click.option("--schedule", type=click.Choice(["plateau", "cosine"]), help="[default: plateau]")
@click.option("--augment", is_flag=True, help="Rotate and flip the images at random.")
@click.option(
    "--augmentations",
    metavar="NAMES",
    help="none, or a comma-separated list of scale, stain, color and quality.  "
    "[default: all for H&E images with --pretrained, otherwise none]",
)
@click.option(
    "--crop", "crop_px", type=int, help="Train on random crops of this side, which is faster."
)
@click.option("--bf16", is_flag=True, help="Train in bfloat16. The model is still fp32.")
@options.calibration
@options.device
@options.as_json
def command(
    images: Path,
    labels: tuple[str, str] | None,
    output_directory: Path,
    device: str,
    as_json: bool,
    **values: Any,
) -> None:
    """Train on a third of the images, certify on half, and evaluate on the last sixth.

    Without a target it stops before certifying. Repeat an interrupted command to resume it.
    Needs the extra `torch`.

    \b
    Example:
      demur train --images tiles --group-by subdirectory --target "fnr<=0.1" --out model
    """
    require_extra("torch")
    from demur_calibration.options import CalibrationOptions
    from demur_calibration.tables.image_manifest import read_labelled_images
    from demur_service.pipelines.new_model import NewModelPipeline, get_unit_indices

    config = _pop_training_config(values)
    has_targets = values["target"] or values["policy"]
    calibration_options = CalibrationOptions.from_options(**values) if has_targets else None
    labelled_images = read_labelled_images(images, labels)
    unit_indices = get_unit_indices(
        labelled_images, values["group_by"], values["unit"], values["subgroup"]
    )
    pipeline = NewModelPipeline(output_directory, open_attempt_log(), print_status, show_progress)
    result = pipeline.train_and_certify(
        labelled_images, unit_indices, config, calibration_options, device
    )

    summary: dict[str, Any] = {"folder": str(output_directory), "model": result.model.fingerprint}
    if result.certificate is None or result.evaluation is None:
        click.echo(json.dumps(summary) if as_json else f"Model {summary['model']}, not certified")
        return
    summary["certificate"] = json.loads(result.certificate.to_json())
    summary["evaluation"] = result.evaluation.model_dump(mode="json")
    text = f"{result.certificate}\n\n{result.evaluation}"
    click.echo(json.dumps(summary, indent=2) if as_json else text)
    if result.evaluation.contradicted:
        raise CheckFailed("the test split contradicts the certificate")


def _pop_training_config(values: dict[str, Any]) -> TrainingConfig:
    """Remove the training options from `values`, except `seed`, which calibration also uses."""
    from demur_scoring.export.options import HUB_PREFIX
    from demur_scoring.model.config import ONNX_GRAPH
    from demur_scoring.training.config import TrainingConfig

    fields = {name: values.pop(name) for name in TrainingConfig.model_fields if name != "seed"}
    name, is_frozen = fields["architecture"], fields["frozen_backbone"]
    if name.startswith(HUB_PREFIX) and not is_frozen:
        raise BadInput(f"the architecture {name} needs --freeze-backbone")
    fields["frozen_backbone"] = name if is_frozen else None
    fields["architecture"] = {
        "name": ONNX_GRAPH if is_frozen else name,
        "cut_after": values.pop("cut_after"),
        "arguments": values.pop("architecture_arguments"),
    }
    if (names := fields["augmentations"]) is not None:
        fields["augmentations"] = () if names == "none" else tuple(map(str.strip, names.split(",")))
    fields["seed"] = values["seed"]
    with translate_validation_error("options"):
        return TrainingConfig(
            **{name: value for name, value in fields.items() if value is not None}
        )
