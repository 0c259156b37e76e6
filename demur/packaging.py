"""`demur.package`: the command `demur package` as a function."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from demur_scoring.export.options import ImportOptions
from demur_scoring.model.artifact import Model
from demur_service.pipelines.packaging import package_model

if TYPE_CHECKING:
    from torch import nn


def package(
    source: Path | str | nn.Module,
    output_directory: Path | str,
    *,
    training_images: Path | str | None = None,
    expected_scores: Path | str | None = None,
    **options: Any,
) -> Model:
    """Create a model directory from a trained network. After any failure, nothing is written.

    Args:
        source: An `.onnx` file, a checkpoint, a Hugging Face model directory, `hf:ORG/NAME`, or a
            torch module from normalised images (N, C, H, W) to outputs, which is left unchanged.
        output_directory: Must not contain a model.
        training_images: A directory or a table of the images. The input checks are fitted to them,
            and calibration refuses them.
        expected_scores: A table of `path,probability` that the model must reproduce.
        **options: Those of the command, with units in the names of sizes: `labels`, `positive`,
            `size_px`, `resize_px`, `mean`, `std`, `spacing_um_px`, `head` and so on.

    Returns:
        The model, with its `directory`, `labels` and `fingerprint`.

    Raises:
        BadInput: The source or an option is invalid, or `output_directory` contains a model.
        CheckFailed: The model does not reproduce `expected_scores`.
    """
    if isinstance(options.get("positive"), str):
        options["positive"] = (options["positive"],)
    return package_model(
        source,
        ImportOptions.from_options(**options),
        Path(output_directory),
        Path(training_images) if training_images else None,
        Path(expected_scores) if expected_scores else None,
    ).model
