"""One resumable training run, from image files to a model directory."""

import hashlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tqdm import tqdm

from demur_core.errors import BadInput, translate_validation_error
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.factory import resolve_device
from demur_scoring.export.checkpoint_files import read_checkpoint
from demur_scoring.export.exporter import export_graph, save_model
from demur_scoring.export.staging import require_no_model
from demur_scoring.images.scan import ImageFile, collect_image_hashes
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import ModelConfig
from demur_scoring.model_ood_check import add_ood_check
from demur_scoring.networks.classifier import Classifier, build_network
from demur_scoring.training.confidence_heads import fit_confidence_head
from demur_scoring.training.config import TrainingConfig
from demur_scoring.training.dataset import ImageDataset, TrainingData, load_training_data
from demur_scoring.training.trainer import Trainer

CHECKPOINT_FILE = "checkpoint.pt"
TEMPORARY_CHECKPOINT_FILE = "checkpoint.part"
TRAINING_RECORD_FILE = "training.json"


def train_model(
    files: Sequence[ImageFile],
    y_true: NDArray[np.int64],
    units: NDArray[Any],
    labels: tuple[str, str],
    config: TrainingConfig,
    output_directory: Path,
    device: str = "auto",
) -> Model:
    """Train a model on all of `files`, write its directory, and return it.

    Args:
        files: The training images.
        y_true: The class of each file.
        units: The group of each file. The validation split does not divide a group.
        labels: The names of classes 0 and 1.
        config: The hyperparameters.
        output_directory: If it contains the checkpoint of an identical run, that run is resumed.
        device: `auto`, `cpu` or `cuda`.

    Raises:
        BadInput: `output_directory` contains a model or another run's checkpoint, there are too
            few usable images, or training diverges.
        ModelError: The architecture cannot be built or exported, or `device` is unusable.
    """
    require_no_model(output_directory)
    device = resolve_device(device)
    torch.set_num_threads(min(torch.get_num_threads(), get_available_cpu_count()))
    torch.backends.cudnn.deterministic = True  # Otherwise the seed does not determine a GPU run.
    output_directory.mkdir(parents=True, exist_ok=True)
    if config.frozen_backbone:
        from demur_scoring.training.linear_probe import train_linear_probe  # It imports timm.

        model, dataset, record = train_linear_probe(
            files, y_true, units, labels, config, output_directory, device
        )
    else:
        model, dataset, record = _train_all_layers(
            files, y_true, units, labels, config, output_directory, device
        )
    model = add_ood_check(
        model, lambda index: dataset.pixels[dataset.rows[index]], units[dataset.rows], device
    )
    record["images"] = dict(zip(labels, np.bincount(dataset.labels).tolist(), strict=True))
    (output_directory / TRAINING_RECORD_FILE).write_text(json.dumps(record, indent=2) + "\n")
    (output_directory / CHECKPOINT_FILE).unlink(missing_ok=True)
    return model


def _train_all_layers(
    files: Sequence[ImageFile],
    y_true: NDArray[np.int64],
    units: NDArray[Any],
    labels: tuple[str, str],
    config: TrainingConfig,
    output_directory: Path,
    device: str,
) -> tuple[Model, ImageDataset, dict[str, Any]]:
    """Return the saved model, the training images, and the entries for `training.json`."""
    data = load_training_data(files, y_true, units, config, output_directory)
    dataset = data.dataset
    config = config.resolve_augmentations(data.preprocessing.mean)
    if config.augmentations:
        tqdm.write(f"Augmentations: {', '.join(config.augmentations)}.", file=sys.stderr)
    with translate_validation_error("options"):
        model_config = ModelConfig(
            architecture=config.architecture,
            labels=labels,
            preprocessing=data.preprocessing,
            input_checks=InputChecks.fit(
                (dataset.pixels[row] for row in dataset.rows), data.preprocessing
            ),
            confidence=config.confidence,
        )
    classifier = create_classifier(data, config)
    export_graph(classifier, data.preprocessing.input_format)  # Fail before training.
    if config.crop_px:
        _validate_crop(classifier, config.crop_px, data.preprocessing.input_format.height_px)
    trainer = Trainer(classifier.to(device), dataset, config)
    image_hashes = [file.content_hash for file in files]
    run_inputs = [config.model_dump(), labels, image_hashes, y_true.tolist(), units.tolist()]
    run_id = hashlib.sha256(json.dumps(run_inputs).encode()).hexdigest()
    _run_epochs(trainer, config.epochs, output_directory / CHECKPOINT_FILE, run_id)
    fit_confidence_head(classifier, dataset, config)

    model = save_model(classifier, model_config, output_directory, collect_image_hashes(files))
    epochs = [vars(epoch) for epoch in trainer.history]
    return model, dataset, {"recipe": config.model_dump(), "epochs": epochs}


def create_classifier(data: TrainingData, config: TrainingConfig) -> Classifier:
    """Seed torch with `config.seed`, and build an untrained classifier for `data`."""
    torch.manual_seed(config.seed)
    preprocessing = data.preprocessing
    network = build_network(
        config.architecture, preprocessing.size_px, config.pretrained, len(preprocessing.mean)
    )
    return Classifier(network, config.confidence, preprocessing.mean, preprocessing.std)


@torch.no_grad()
def _validate_crop(classifier: Classifier, crop_px: int, size_px: int) -> None:
    if crop_px > size_px:
        raise BadInput(f"the crop of {crop_px} px exceeds the input size of {size_px} px")
    try:
        classifier(torch.zeros(1, crop_px, crop_px, len(classifier.mean), dtype=torch.uint8))
    except (RuntimeError, AssertionError) as error:
        raise BadInput(
            f"the architecture accepts inputs of {size_px} px but not crops of {crop_px} px"
        ) from error


def _run_epochs(trainer: Trainer, epoch_count: int, checkpoint_path: Path, run_id: str) -> None:
    if checkpoint_path.exists():
        checkpoint = read_checkpoint(checkpoint_path)
        # Another run may have trained on images that this run holds out for calibration.
        if checkpoint.get("run") != run_id:
            raise BadInput(
                f"{CHECKPOINT_FILE} in the output directory is from a run with other images or "
                "options: repeat that command, or choose another directory"
            )
        trainer.load_state_dict(checkpoint)
        tqdm.write(f"Resuming after epoch {len(trainer.history)}.", file=sys.stderr)
    while len(trainer.history) < epoch_count:
        epoch = trainer.run_epoch()
        temporary_path = checkpoint_path.with_name(TEMPORARY_CHECKPOINT_FILE)
        torch.save(trainer.state_dict() | {"run": run_id}, temporary_path)
        temporary_path.replace(checkpoint_path)
        tqdm.write(str(epoch), file=sys.stderr)
