"""Training a linear head on the embeddings of a frozen encoder, which are computed once."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from tqdm import tqdm

from demur_core.errors import BadInput
from demur_scoring.export.hub_source import load_hub_network, translate_library_error
from demur_scoring.export.module_import import find_channel_count, import_module
from demur_scoring.export.options import TIMM_PREFIX, ImportOptions, is_hub_source
from demur_scoring.export.pretrained import PretrainedNetwork
from demur_scoring.export.timm_source import load_timm_network
from demur_scoring.images.input_format import get_width_and_height
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.images.scan import ImageFile
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ONNX_GRAPH, Architecture
from demur_scoring.networks.timm_arguments import disable_hub_telemetry
from demur_scoring.training.confidence_heads import (
    compute_standardization,
    fit_svm,
    set_decision_function,
)
from demur_scoring.training.config import FINE_TUNING_FIELDS, TrainingConfig
from demur_scoring.training.dataset import (
    DIHEDRAL_TRANSFORM_COUNT,
    ImageDataset,
    infer_geometry,
    load_training_data,
    split_rows,
)

# scikit-learn's alpha. The first is kept if no fold can be validated.
_L2_PENALTIES = (10.0, 1000.0, 100.0, 1.0, 0.1)
_FOLD_COUNT = 5
_MAX_ITERATION_COUNT = 2000


def train_linear_probe(
    files: Sequence[ImageFile],
    y_true: NDArray[np.int64],
    units: NDArray[Any],
    labels: tuple[str, str],
    config: TrainingConfig,
    output_directory: Path,
    device: str,
) -> tuple[Model, ImageDataset, dict[str, Any]]:
    """Write the model of `config.frozen_backbone` and a new head. Arguments are `train_model`'s.

    Returns:
        The model, the training images, and the entries for `training.json`.

    Raises:
        BadInput: The encoder cannot be loaded or exported, or there are too few usable images.
    """
    encoder, options = _load_encoder(config, labels)
    options = _complete_geometry(encoder, options, files, config)
    preprocessing = options.build_config(ONNX_GRAPH).preprocessing
    dataset = load_training_data(
        files, y_true, units, config, output_directory, preprocessing
    ).dataset
    transforms = range(DIHEDRAL_TRANSFORM_COUNT if config.augment else 1)
    embeddings = _compute_embeddings(encoder, dataset, preprocessing, transforms, config, device)
    classes = np.tile(dataset.labels, len(transforms))
    head = nn.Linear(embeddings.shape[1], 2)
    record: dict[str, Any] = {"recipe": config.model_dump(exclude=set(FINE_TUNING_FIELDS))}
    if config.confidence == "margin":
        fit_svm(head, embeddings, torch.from_numpy(classes))
    else:
        row_units = np.tile(units[dataset.rows], len(transforms))
        l2_penalty = fit_logistic_regression(head, embeddings, classes, row_units, config.seed)
        record["l2_penalty"] = l2_penalty
        tqdm.write(f"Fitted the head with an L2 penalty of {l2_penalty:g}.", file=sys.stderr)
    model = import_module(nn.Sequential(encoder.cpu(), head), options, output_directory, files)
    return model, dataset, record


@torch.no_grad()
def fit_logistic_regression(
    layer: nn.Linear, embeddings: Tensor, classes: NDArray[np.int64], units: NDArray[Any], seed: int
) -> float:
    """Set `layer` to a class-balanced logistic regression on the standardised `embeddings`.

    Returns:
        The L2 penalty with the lowest balanced log loss, cross-validated on whole `units`.
    """
    mean, std = compute_standardization(embeddings)
    features = ((embeddings - mean) / std).double().numpy()

    def fit_rows(rows: NDArray[np.intp], l2_penalty: float) -> Any:
        estimator = LogisticRegression(
            alpha=l2_penalty, class_weight="balanced", max_iter=_MAX_ITERATION_COUNT
        )
        return estimator.fit(features[rows], classes[rows])

    all_rows, losses = np.arange(len(classes)), np.zeros(len(_L2_PENALTIES))
    weights = 1 / np.bincount(classes)[classes]
    for held_out in split_rows(units, [1 / _FOLD_COUNT] * _FOLD_COUNT, seed):
        rows = np.setdiff1d(all_rows, held_out)
        if not len(held_out) or len(set(classes[rows])) < 2:
            continue
        for index, l2_penalty in enumerate(_L2_PENALTIES):
            margins = fit_rows(rows, l2_penalty).decision_function(features[held_out])
            signs = 1 - 2 * classes[held_out]
            losses[index] += weights[held_out] @ np.logaddexp(0, signs * margins)
    l2_penalty = _L2_PENALTIES[losses.argmin()]
    estimator = fit_rows(all_rows, l2_penalty)
    set_decision_function(layer, estimator, mean, std)
    return l2_penalty


def _load_encoder(config: TrainingConfig, labels: tuple[str, str]) -> PretrainedNetwork:
    source = config.frozen_backbone or ""
    options = ImportOptions.from_options(
        labels=labels,
        size_px=config.size_px,
        confidence=config.confidence,
        output_type="logits",
        pooling=config.pooling,
        architecture_arguments=config.architecture.arguments,
    )
    if is_hub_source(source):
        return load_hub_network(source, options, is_encoder=True)
    if not (source.startswith(TIMM_PREFIX) and config.pretrained):
        raise BadInput(
            "--freeze-backbone needs a pretrained --architecture: hf:ORG/NAME, a Hugging Face "
            f"model directory, or timm/NAME with --pretrained; not {source!r}"
        )
    disable_hub_telemetry()
    with translate_library_error(f"cannot load {source!r}"):
        name = Architecture(name=source).name.removeprefix(TIMM_PREFIX)
        return load_timm_network(name, options, is_encoder=True)


def _complete_geometry(
    encoder: nn.Module, options: ImportOptions, files: Sequence[ImageFile], config: TrainingConfig
) -> ImportOptions:
    """Resize whole images to the encoder's input size: a crop would discard labelled tissue."""
    width_px, height_px = get_width_and_height(options.size_px or 0)
    if width_px != height_px:
        raise BadInput(f"the encoder's input is {width_px}x{height_px} px: give a square --size")
    geometry = infer_geometry(files, config.model_copy(update={"size_px": width_px}))
    channel_count = find_channel_count(encoder.parameters(), options)
    update = geometry.model_dump(include={"spacing_um_px", "native_px", "icc"}) | {
        "resize_px": None,
        "bit_depth": geometry.bit_depth,
        "greyscale": geometry.keeps_depth and channel_count == 3,
    }
    return options.model_copy(update=update).with_channel_count(channel_count)


@torch.no_grad()
def _compute_embeddings(
    encoder: nn.Module,
    dataset: ImageDataset,
    preprocessing: Preprocessing,
    transforms: Sequence[int],
    config: TrainingConfig,
    device: str,
) -> Tensor:
    """Return the embeddings of all of `dataset` under each of `transforms` in turn."""
    encoder.eval().to(device)
    mean, std = (
        torch.tensor(row, device=device) for row in (preprocessing.mean, preprocessing.std)
    )
    batches = list(dataset.iter_batches(config.batch_size))
    steps = [(batch, transform) for transform in transforms for batch in batches]
    embeddings = []
    for batch, transform in tqdm(steps, "Embedding", unit="batch", leave=False, disable=None):
        images = (batch.to_tensor(transform).to(device) / 255 - mean) / std
        with translate_library_error("the encoder does not run"):
            embeddings.append(encoder(images.permute(0, 3, 1, 2)).to("cpu", copy=True))
    return torch.cat(embeddings)
