"""Synthetic radiographs, and the float pipeline with which a user would score them."""

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import functional


def make_radiograph(seed=0, height_px=90, width_px=70, brightness=0.5, bit_depth=12):
    """Return smooth uint16 samples (H, W), whose mean is about `brightness` times white."""
    rng = np.random.default_rng(seed)
    cells = Image.fromarray(rng.normal(brightness, 0.12, (7, 6)).astype(np.float32))
    intensity = np.asarray(cells.resize((width_px, height_px), Image.Resampling.BICUBIC))
    intensity = intensity + rng.normal(0, 0.004, intensity.shape)
    return np.rint(np.clip(intensity, 0, 1) * (2**bit_depth - 1)).astype(np.uint16)


def resize_intensity(intensity, height_px, width_px):
    """Return `intensity` (H, W) as a float tensor (1, height_px, width_px), resized by torch."""
    tensor = torch.from_numpy(np.array(intensity, np.float32, order="C"))
    return functional.resize(tensor[None], [height_px, width_px])
