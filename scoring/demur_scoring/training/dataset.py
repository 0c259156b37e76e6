"""The training set: preprocessing as in serving, group splits, batching and augmentation."""

import math
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm import tqdm

from demur_core.errors import BadInput, translate_validation_error
from demur_scoring.images.input_format import InputPixels
from demur_scoring.images.pixel_spacing import MAX_MICROSCOPE_UM_PX
from demur_scoring.images.preprocessing import Preprocessing, Rejection
from demur_scoring.images.scan import ImageFile, compute_median_side_px, iter_preprocessed
from demur_scoring.networks.classifier import Classifier
from demur_scoring.training.config import TrainingConfig

DIHEDRAL_TRANSFORM_COUNT = 8
SPLIT_FRACTIONS = {"training": 1 / 3, "calibration": 1 / 2, "test": 1 / 6}

_MIN_PIXEL_STD = 0.01


@dataclass(frozen=True)
class ImageDataset:
    """Preprocessed, labelled images. Subsets share the arrays, since `pixels` is memory-mapped.

    Attributes:
        pixels: Shape (N, H, W, C).
        y_true: Shape (N,): the class of each image.
        units: Shape (N,): the group of each image, such as its patient.
        rows: The indices into these arrays that belong to this data set.
    """

    pixels: InputPixels
    y_true: NDArray[np.int64]
    units: NDArray[Any]
    rows: NDArray[np.intp]

    @property
    def labels(self) -> NDArray[np.int64]:
        """The class of each of `rows`."""
        return self.y_true[self.rows]

    def select_subset(self, indices: NDArray[np.intp]) -> ImageDataset:
        """Return the data set of `rows[indices]`."""
        return replace(self, rows=self.rows[indices])

    def oversample_minority_class(self, rng: np.random.Generator) -> ImageDataset:
        """Return all images, shuffled, with the minority class repeated to the majority's size."""
        class_indices = [np.flatnonzero(self.labels == label) for label in (0, 1)]
        class_size = max(map(len, class_indices))
        balanced = [np.resize(rng.permutation(indices), class_size) for indices in class_indices]
        return self.select_subset(rng.permutation(np.concatenate(balanced)))

    def iter_batches(self, batch_size: int) -> Iterator[ImageDataset]:
        """Yield batches of nearly equal size: a last batch of one image would break batch norm."""
        row_count = len(self.rows)
        batch_count = max(1, min(math.ceil(row_count / batch_size), row_count // 2))
        for rows in np.array_split(self.rows, batch_count):
            yield replace(self, rows=rows)

    def to_tensor(self, transforms: NDArray[np.int64] | int = 0) -> Tensor:
        """Return the pixels, with one dihedral transform for each image or the same for all.

        Transform t flips vertically if t >= 4, and then rotates by t × 90°.
        """
        transforms = np.broadcast_to(transforms, len(self.rows))
        images = [
            np.rot90(self.pixels[row, :: -1 if transform >= 4 else 1], transform % 4)
            for row, transform in zip(self.rows, transforms, strict=True)
        ]
        return torch.from_numpy(np.ascontiguousarray(np.stack(images)))

    @torch.no_grad()
    def extract_features(
        self, classifier: Classifier, batch_size: int, transform: int = 0
    ) -> Tensor:
        """Return the features (N, F) under `transform`. Puts `classifier` in evaluation mode."""
        classifier.eval()
        device = classifier.mean.device
        batches = (batch.to_tensor(transform).to(device) for batch in self.iter_batches(batch_size))
        return torch.cat([classifier.forward_features(pixels) for pixels in batches])


@dataclass(frozen=True)
class TrainingData:
    """A data set, and the preprocessing whose geometry and normalisation were fitted to it."""

    dataset: ImageDataset
    preprocessing: Preprocessing


def split_rows(
    units: NDArray[Any], fractions: Sequence[float], seed: int
) -> list[NDArray[np.intp]]:
    """Split rows at random, keeping the rows of each unit together.

    The split ignores labels: a stratified calibration split would not be an i.i.d. sample.

    Args:
        units: The group of each row.
        fractions: The fraction of the distinct units in each split.
        seed: Determines the split.

    Returns:
        The row indices of each split, ascending.
    """
    distinct_units, unit_indices = np.unique(units, return_inverse=True)
    unit_ranks = np.random.default_rng(seed).permutation(len(distinct_units))
    boundaries = np.round(np.cumsum(fractions)[:-1] * len(distinct_units))
    split_indices = np.searchsorted(boundaries, unit_ranks, side="right")[unit_indices]
    return [np.flatnonzero(split_indices == index) for index in range(len(fractions))]


def load_training_data(
    files: Sequence[ImageFile],
    y_true: NDArray[np.int64],
    units: NDArray[Any],
    config: TrainingConfig,
    temporary_directory: Path,
    preprocessing: Preprocessing | None = None,
) -> TrainingData:
    """Preprocess `files`, excluding those that are unreadable or have an unusable geometry.

    The pixels are kept in an anonymous file in `temporary_directory`, so they need not fit in RAM.
    The default `preprocessing` is that of `infer_geometry`.

    Raises:
        BadInput: The usable images do not have both labels, or their size is out of range.
    """
    preprocessing = preprocessing or infer_geometry(files, config)
    input_format = preprocessing.input_format
    shape, channel_count = (len(files), *input_format.shape), input_format.channel_count
    rows, rejection_counts = [], Counter[str]()
    mean_sum, mean_square_sum = np.zeros(channel_count), np.zeros(channel_count)
    with tempfile.TemporaryFile(dir=temporary_directory) as pixel_file:
        for row, image in enumerate(iter_preprocessed(files, preprocessing)):
            if isinstance(image, Rejection):
                rejection_counts[image.reason] += 1
                pixel_file.write(np.zeros(input_format.shape, input_format.dtype).tobytes())
                continue
            rows.append(row)
            channels = image.reshape(-1, channel_count).T.astype(np.float64, order="C") / 255
            mean_sum += channels.mean(axis=1)
            mean_square_sum += np.square(channels).mean(axis=1)
            pixel_file.write(image.tobytes())
        pixel_file.flush()
        pixels = np.memmap(pixel_file, input_format.dtype, "r", shape=shape)
    summary = ", ".join(f"{count:,} {reason}" for reason, count in rejection_counts.items())
    if len(set(y_true[rows])) < 2:
        raise BadInput(
            f"the training split needs usable images of both labels (unusable: {summary or 'none'})"
        )
    if summary:
        tqdm.write(f"Excluded from training: {summary}.", file=sys.stderr)
    mean = mean_sum / len(rows)
    std = np.sqrt(np.maximum(mean_square_sum / len(rows) - mean**2, _MIN_PIXEL_STD**2))
    normalization = {"mean": tuple(mean.round(4).tolist()), "std": tuple(std.round(4).tolist())}
    dataset = ImageDataset(pixels, y_true, units, np.array(rows))
    return TrainingData(dataset, preprocessing.model_copy(update=normalization))


def infer_geometry(files: Sequence[ImageFile], config: TrainingConfig) -> Preprocessing:
    """Use the size and spacing of `config`, or else the medians of `files`; no normalisation."""
    readable_files = [file for file in files if file.image_hash]
    native_px = compute_median_side_px(files)
    size_px = config.size_px or native_px
    deep_count = sum(bool(file.deep_hash) for file in readable_files)
    is_greyscale = config.greyscale or config.bit_depth or 2 * deep_count > len(readable_files)
    channel_count = 1 if is_greyscale else 3
    spacing_um_px = config.spacing_um_px
    sides_um = [file.side_px * file.spacing_um_px for file in readable_files if file.spacing_um_px]
    if spacing_um_px is None and len(sides_um) == len(readable_files):
        spacing_um_px = median(sides_um) / size_px
        # A radiograph is resized whole: its extent is the patient's size, not a magnification.
        if is_greyscale and median(sides_um) / native_px > MAX_MICROSCOPE_UM_PX:
            spacing_um_px = None
    with translate_validation_error("image size"):
        return Preprocessing(
            size_px=size_px,
            mean=(0,) * channel_count,
            std=(1,) * channel_count,
            spacing_um_px=spacing_um_px,
            native_px=None if native_px == size_px else native_px,
            icc=config.icc,
            bit_depth=config.bit_depth,
        )
