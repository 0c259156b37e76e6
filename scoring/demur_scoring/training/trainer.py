"""The training loop, one epoch for each call, so that a run can be checkpointed and resumed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from demur_core.errors import BadInput
from demur_scoring.networks.classifier import Classifier
from demur_scoring.training.augmentation import Augmenter
from demur_scoring.training.config import TrainingConfig
from demur_scoring.training.dataset import DIHEDRAL_TRANSFORM_COUNT, ImageDataset, split_rows

_VALIDATION_FRACTION = 0.15
_PLATEAU_FACTOR = 0.1
# With `crop_px`, this last fraction of the steps adapts batch norm's statistics to whole images.
_UNCROPPED_FRACTION = 0.05


@dataclass(frozen=True)
class EpochSummary:
    """The results of one epoch. The fields are stored in `training.json` and in checkpoints."""

    number: int
    learning_rate: float
    loss: float
    validation_accuracy: float | None

    def __str__(self) -> str:
        text = f"Epoch {self.number}: learning rate {self.learning_rate:.2g}, loss {self.loss:.4f}"
        if self.validation_accuracy is None:
            return text
        return f"{text}, balanced validation accuracy {self.validation_accuracy:.1%}"


class Trainer:
    """Adam on the cross-entropy of class-balanced data: for two logits, the paper's BCE loss.

    Attributes:
        history: The completed epochs.

    Raises:
        BadInput: The plateau schedule needs a validation split, and `dataset` is too small.
    """

    def __init__(
        self, classifier: Classifier, dataset: ImageDataset, config: TrainingConfig
    ) -> None:
        self.history: list[EpochSummary] = []
        self._classifier = classifier.to(memory_format=torch.channels_last)
        self._config = config
        self._augmenter = Augmenter(config.augmentations or ())
        self._training_set = dataset
        self._validation_set = None
        if config.schedule == "plateau":
            self._training_set, self._validation_set = _split_validation_set(dataset, config.seed)
        if config.confidence == "mc-dropout":
            classifier.network.trains_with_dropout = True
        self._optimizer = torch.optim.Adam(classifier.network.parameters())

    def run_epoch(self) -> EpochSummary:
        """Train for one epoch, append its summary to `history`, and return it.

        Raises:
            BadInput: The loss is not finite.
        """
        # Each epoch has its own seed, so a resumed run is identical to an uninterrupted one.
        rng = np.random.default_rng([self._config.seed, len(self.history)])
        torch.manual_seed(int(rng.integers(2**63)))
        balanced_set = self._training_set.oversample_minority_class(rng)
        batches = list(balanced_set.iter_batches(self._config.batch_size))
        epoch_number = len(self.history) + 1
        initial_learning_rate = self._compute_learning_rate(0)
        self._classifier.train()
        losses = []
        title = f"Epoch {epoch_number} of {self._config.epochs}"
        for step, batch in enumerate(tqdm(batches, title, unit="batch", leave=False, disable=None)):
            self._optimizer.param_groups[0]["lr"] = self._compute_learning_rate(step / len(batches))
            side_px = self._compute_input_side_px((step + 1) / len(batches))
            losses.append(self._train_batch(batch, side_px, rng))
        self._classifier.eval()
        if not np.isfinite(losses).all():
            raise BadInput("training diverged: the loss is not finite. Lower the learning rate")
        accuracy = self._compute_validation_accuracy()
        summary = EpochSummary(
            epoch_number, initial_learning_rate, float(np.mean(losses)), accuracy
        )
        self.history.append(summary)
        return summary

    def state_dict(self) -> dict[str, Any]:
        """Return the weights, the optimizer's state and the history, for a checkpoint."""
        return {
            "classifier": self._classifier.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "history": [vars(epoch) for epoch in self.history],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self._classifier.load_state_dict(state["classifier"])
        self._optimizer.load_state_dict(state["optimizer"])
        self.history = [EpochSummary(**epoch) for epoch in state["history"]]

    def _compute_learning_rate(self, epoch_fraction: float) -> float:
        if self._config.schedule == "cosine":
            progress = (len(self.history) + epoch_fraction) / self._config.epochs
            return self._config.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        accuracies = np.array([epoch.validation_accuracy for epoch in self.history], dtype=float)
        plateau_count = int(np.sum(accuracies[1:] <= np.maximum.accumulate(accuracies)[:-1]))
        return self._config.learning_rate * _PLATEAU_FACTOR**plateau_count

    def _compute_input_side_px(self, epoch_fraction: float) -> int:
        progress = (len(self.history) + epoch_fraction) / self._config.epochs
        if self._config.crop_px and progress <= 1 - _UNCROPPED_FRACTION:
            return self._config.crop_px
        return int(self._training_set.pixels.shape[1])

    def _train_batch(self, batch: ImageDataset, side_px: int, rng: np.random.Generator) -> float:
        """Take one optimizer step, and return the loss before it."""
        network, device = self._classifier.network, self._classifier.mean.device
        image_count = len(batch.rows)
        pixels = batch.to_tensor(
            rng.integers(DIHEDRAL_TRANSFORM_COUNT, size=image_count) if self._config.augment else 0
        )
        pixels = self._augmenter.augment_batch(pixels, side_px)
        masks = network.sample_dropout_masks(image_count) if network.trains_with_dropout else []
        with torch.autocast(device.type, torch.bfloat16, enabled=self._config.bf16):
            features = self._classifier.forward_features(pixels.to(device))
        logits = network.forward_head(features.float(), [mask.to(device) for mask in masks])
        loss = functional.cross_entropy(logits, torch.from_numpy(batch.labels).to(device))
        self._optimizer.zero_grad()
        torch.autograd.backward(loss)
        self._optimizer.step()
        return loss.item()

    @torch.no_grad()
    def _compute_validation_accuracy(self) -> float | None:
        """Return the balanced accuracy (the mean recall), or None without a validation set."""
        if self._validation_set is None:
            return None
        features = self._validation_set.extract_features(self._classifier, self._config.batch_size)
        y_pred = self._classifier.network.forward_head(features).argmax(dim=1).cpu().numpy()
        y_true = self._validation_set.labels
        return float(np.mean([np.mean(y_pred[y_true == label] == label) for label in (0, 1)]))


def _split_validation_set(dataset: ImageDataset, seed: int) -> list[ImageDataset]:
    """Return the training set and the validation set."""
    fractions = [1 - _VALIDATION_FRACTION, _VALIDATION_FRACTION]
    split_indices = split_rows(dataset.units[dataset.rows], fractions, seed)
    splits = [dataset.select_subset(indices) for indices in split_indices]
    if any(len(set(split.labels)) < 2 for split in splits):
        raise BadInput(
            "the training split is too small to hold out validation images of both labels: "
            "give more images or patients, or use the cosine schedule, which needs none"
        )
    return splits
