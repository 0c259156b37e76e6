"""The workflow of `demur package`: import a source, prove the import, and only then publish it."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from demur_calibration.tables.column_parsers import parse_number_column
from demur_calibration.tables.image_manifest import read_image_paths, resolve_image_paths
from demur_calibration.tables.readers import read_table
from demur_core.errors import BadInput
from demur_core.extras import require_extra
from demur_scoring.export.expected_scores import ScoreComparison, verify_expected_scores
from demur_scoring.export.onnx_import import import_onnx
from demur_scoring.export.options import ImportOptions, is_hub_source
from demur_scoring.export.staging import stage_model_directory
from demur_scoring.images.scan import ImageFile, preprocess_file, scan_image_files
from demur_scoring.model.artifact import Model
from demur_scoring.model_ood_check import add_ood_check

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class PackageResult:
    """A packaged model. `comparison` is None without expected scores."""

    model: Model
    comparison: ScoreComparison | None


def package_model(
    source: Path | str | nn.Module,
    options: ImportOptions,
    output_directory: Path,
    training_images: Path | None = None,
    expected_scores: Path | None = None,
) -> PackageResult:
    """Create a model directory from `source`. After any failure, nothing has been written.

    Args:
        source: An `.onnx` file, a checkpoint, a Hugging Face model or a torch module.
        options: What the source itself does not state.
        output_directory: Must not contain a model.
        training_images: A directory or a table of the images. The input checks are fitted to them,
            and calibration refuses them.
        expected_scores: A table of `path,probability` that the model must reproduce.

    Raises:
        BadInput: An input or an option is invalid, or `output_directory` contains a model.
        CheckFailed: The model does not reproduce `expected_scores`.
        MissingExtraError: The source needs the extra `torch`, which is not installed.
    """
    options.require_unambiguous_positive()
    expected = _read_expected_scores(expected_scores) if expected_scores else None
    with stage_model_directory(output_directory) as directory:
        files = scan_image_files(read_image_paths(training_images)) if training_images else []
        model = _import_source(source, options, directory, files)
        comparison = verify_expected_scores(model, *expected) if expected else None
        if files:
            preprocessing, units = model.preprocessing, np.arange(len(files))
            add_ood_check(model, lambda index: preprocess_file(files[index], preprocessing), units)
        del model  # Only one copy of the weights is in memory at a time.
    return PackageResult(Model.load(output_directory), comparison)


def _import_source(
    source: Path | str | nn.Module,
    options: ImportOptions,
    directory: Path,
    files: Sequence[ImageFile],
) -> Model:
    if options.pooling and not options.head:
        raise BadInput("--pooling selects the embedding of an encoder, and needs --head")
    if not isinstance(source, str | PathLike):
        return _import_torch_module(source, options, directory, files)
    path, is_hub_model = Path(source), is_hub_source(str(source))
    if not (is_hub_model or path.is_file()):
        raise BadInput(
            f"the source {str(source)!r} does not exist. A Hugging Face model is named hf:ORG/NAME"
        )
    if not is_hub_model and path.suffix.lower() == ".onnx":
        _require_no_layer_options(options, "an ONNX file")
        return import_onnx(path, options, directory, files)
    require_extra("torch")
    if is_hub_model or options.head:
        from demur_scoring.export.hub_import import import_pretrained

        return import_pretrained(str(source), options, directory, files)
    from demur_scoring.export.checkpoint_import import import_checkpoint

    return import_checkpoint(path, options, directory, files)


def _import_torch_module(
    source: object, options: ImportOptions, directory: Path, files: Sequence[ImageFile]
) -> Model:
    require_extra("torch")
    from torch import nn

    from demur_scoring.export.module_import import import_module

    if not isinstance(source, nn.Module):
        raise BadInput(f"the source is a {type(source).__name__}, not a path or a torch.nn.Module")
    _require_no_layer_options(options, "a torch module")
    return import_module(source, options, directory, files)


def _require_no_layer_options(options: ImportOptions, source_kind: str) -> None:
    if options.architecture or options.architecture_arguments or options.cut_after or options.head:
        raise BadInput(
            f"{source_kind} has its own graph: omit --architecture, its arguments, --cut-after "
            "and --head"
        )


def _read_expected_scores(path: Path) -> tuple[list[Path], NDArray[np.float64]]:
    table = read_table(path, ("path", "probability"))
    probabilities = parse_number_column(table, "probability")
    is_valid = (probabilities >= 0) & (probabilities <= 1)
    hint = "It must be the probability of the positive label, from 0 to 1."
    table.raise_for_invalid_rows("probability", ~is_valid, hint)
    return resolve_image_paths(table, path), probabilities
