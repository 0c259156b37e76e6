"""Random changes of magnification, stain, colour and image quality, as between laboratories.

Random numbers come from torch's global generator, which the trainer seeds in each epoch.
"""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from demur_scoring.training.config import AugmentationName

# Each augmentation skips some images, so that training also covers the original distribution.
_SCALE_PROBABILITY = 0.6
_STAIN_PROBABILITY = 0.7
_COLOR_PROBABILITY = 0.6
_BLUR_PROBABILITY = 0.2
_JPEG_PROBABILITY = 0.25

_MAX_MAGNIFICATION = 2.2
# The optical densities in RGB of haematoxylin, eosin and DAB (Ruifrok and Johnston, 2001).
_STAIN_VECTORS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_STAIN_VECTOR_STD = 0.05
_MAX_STAIN_RATIOS = (1.7, 1.7, 1.3)
_DENSITY_RANGE = (0.45, 1.4)
_MAX_CHANNEL_GAIN = 1.12
_MAX_GAMMA = 1.4


class Augmenter:
    """Applies the augmentations `names` to each image of a batch independently."""

    def __init__(self, names: Collection[AugmentationName]) -> None:
        self._changes_scale = "scale" in names
        color_jitter = v2.ColorJitter((0.65, 1.2), (0.6, 1.3), (0.6, 1.3), hue=0.05)
        # Through Pillow, since torchvision has deprecated its own codecs.
        jpeg = v2.Compose([v2.ToPILImage(), v2.JPEG((20, 90)), v2.PILToTensor()])
        # In physical order: the slide, the camera, the focus, the file.
        steps: list[tuple[AugmentationName, float, Callable[[Tensor], Tensor]]] = [
            ("stain", _STAIN_PROBABILITY, jitter_stains),
            ("color", _COLOR_PROBABILITY, v2.Compose([jitter_camera_response, color_jitter])),
            ("quality", _BLUR_PROBABILITY, v2.GaussianBlur(7, sigma=(0.3, 1.5))),
            ("quality", _JPEG_PROBABILITY, jpeg),
        ]
        self._steps = [(probability, step) for name, probability, step in steps if name in names]

    def augment_batch(self, pixels: Tensor, side_px: int) -> Tensor:
        """Return uint8 `pixels` (N, H, H, 3) augmented, as crops (N, side_px, side_px, 3)."""
        if not (self._steps or self._changes_scale) and side_px == pixels.shape[1]:
            return pixels
        images = [self._augment_image(image, side_px) for image in pixels.permute(0, 3, 1, 2)]
        return torch.stack([image.permute(1, 2, 0) for image in images]).contiguous()

    def _augment_image(self, image: Tensor, side_px: int) -> Tensor:
        magnification = 1.0
        if self._changes_scale and torch.rand(()) < _SCALE_PROBABILITY:
            magnification = _sample_ratio(_MAX_MAGNIFICATION)
        image = crop_at_magnification(image, magnification, side_px)
        for probability, step in self._steps:
            if torch.rand(()) < probability:
                image = step(image)
        return image


def crop_at_magnification(image: Tensor, magnification: float, side_px: int) -> Tensor:
    """Return a random square of `image` (3, H, H), magnified, with a side of `side_px`.

    A field of view wider than `image` is filled by reflection, which adds no artificial edge.
    """
    field_px = round(side_px / magnification)
    if (padding_px := field_px - image.shape[1]) > 0:
        padding = ((0, 0), (0, padding_px), (0, padding_px))
        image = torch.from_numpy(np.pad(image.numpy(), padding, mode="symmetric"))
    top, left = torch.randint(image.shape[1] - field_px + 1, (2,)).tolist()
    crop: Tensor = functional.resized_crop(image, top, left, field_px, field_px, [side_px] * 2)
    return crop.contiguous()


def jitter_stains(image: Tensor) -> Tensor:
    """Change the amount and hue of each stain, and the overall density, of uint8 `image` (3, H, W).

    This is colour deconvolution by the Beer–Lambert law, so white stays white. A greyscale image
    has no stain, and is returned unchanged.
    """
    if _is_greyscale(image):
        return image
    amounts = torch.tensor([_sample_ratio(max_ratio) for max_ratio in _MAX_STAIN_RATIOS])
    amounts *= _sample_log_uniform(*_DENSITY_RANGE)
    vectors = (_STAIN_VECTORS + _STAIN_VECTOR_STD * torch.randn(3, 3)).clamp(min=0)
    mixing = torch.linalg.solve(_STAIN_VECTORS, amounts[:, None] * vectors)
    log_transmittance = torch.log((image.flatten(1) + 1.0) / 256)
    return _round_to_uint8(256 * torch.exp(mixing.T @ log_transmittance) - 1).view(image.shape)


def jitter_camera_response(image: Tensor) -> Tensor:
    """Change the gamma of uint8 `image` (3, H, W), and its white balance unless greyscale."""
    values = 255 * (image / 255) ** _sample_ratio(_MAX_GAMMA)
    if not _is_greyscale(image):
        values *= torch.tensor([_sample_ratio(_MAX_CHANNEL_GAIN) for _ in range(3)])[:, None, None]
    return _round_to_uint8(values)


def _is_greyscale(image: Tensor) -> bool:
    return torch.equal(image[0], image[1]) and torch.equal(image[1], image[2])


def _round_to_uint8(values: Tensor) -> Tensor:
    return values.round().clamp(0, 255).to(torch.uint8)


def _sample_ratio(max_ratio: float) -> float:
    return _sample_log_uniform(1 / max_ratio, max_ratio)


def _sample_log_uniform(low: float, high: float) -> float:
    return low * math.pow(high / low, torch.rand(()).item())
