"""Factories of small models, and of tiles that they classify."""

import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from demur_scoring.export.exporter import save_model
from demur_scoring.images.preprocessing import Preprocessing
from demur_scoring.input_checks.checks import InputChecks
from demur_scoring.model.config import Architecture, ModelConfig
from demur_scoring.networks.classifier import Classifier, build_network

LABELS = ("non-tumor", "tumor")
SIZE_PX = 32


def make_model_config(
    architecture="small-cnn",
    size_px=SIZE_PX,
    confidence="softmax",
    labels=LABELS,
    **preprocessing_fields,
):
    """Return a ModelConfig; `preprocessing_fields` are passed to Preprocessing."""
    return ModelConfig(
        architecture=Architecture(name=architecture),
        labels=labels,
        preprocessing=Preprocessing(
            size_px=size_px, mean=(0.5,) * 3, std=(0.25,) * 3, **preprocessing_fields
        ),
        input_checks=InputChecks.create_default(),
        confidence=confidence,
    )


def make_one_channel_model(directory, size_px=(40, 32)):
    """Write and return an untrained small CNN whose input is float32 and not square."""
    preprocessing = Preprocessing(size_px=size_px, mean=(0.5,), std=(0.25,))
    config = make_model_config().model_copy(
        update={
            "preprocessing": preprocessing,
            "input_checks": InputChecks.create_for_preprocessing(preprocessing),
        }
    )
    network = build_network(config.architecture, size_px, channel_count=1)
    classifier = Classifier(network, config.confidence, preprocessing.mean, preprocessing.std)
    return save_model(classifier, config, directory)


def make_model(directory, seed=0, training_hashes=None, **config_options):
    """Write and return a small CNN that classifies blue tiles as positive and red as negative.

    Each `seed` gives a different fingerprint. `config_options` are passed to `make_model_config`.
    """
    config = make_model_config(**config_options)
    preprocessing = config.preprocessing
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(seed)
        network = build_network(config.architecture, preprocessing.size_px)
        # Channel 0 carries red minus blue through every layer, and channel 1 its negation.
        for layer in (network.conv1, network.conv2, network.fc1):
            layer.weight[:2] = 0
            layer.bias[:2] = 0
        network.fc2.weight *= 0.01
        network.fc2.bias[:] = 0
        for channel, sign in enumerate((1, -1)):
            network.conv1.weight[channel, 0] = sign / 16
            network.conv1.weight[channel, 2] = -sign / 16
            network.conv2.weight[channel, channel] = 1 / 16
            network.fc1.weight[channel, 16 * channel : 16 * (channel + 1)] = 1 / 16
            network.fc2.weight[channel, channel] = 6
    classifier = Classifier(network, config.confidence, preprocessing.mean, preprocessing.std)
    return save_model(classifier, config, Path(directory), training_hashes)


def make_tile_pixels(blueness, seed=0, size_px=SIZE_PX):
    """Return a textured tile that passes the default input checks.

    For `make_model`, a `blueness` of 1 is positive and -1 negative, with a softmax confidence over
    0.99; 0 gives a confidence under 0.7. Each `seed` gives different pixels.
    """
    rng = np.random.default_rng(seed)
    cells = rng.normal(0, 22, (size_px // 2 + 1,) * 2).astype(np.float32)
    texture = np.asarray(Image.fromarray(cells).resize((size_px,) * 2, Image.Resampling.BICUBIC))
    colour = np.array([160 - 40 * blueness, 110, 160 + 40 * blueness])
    return np.clip(colour + texture[..., None], 0, 255).astype(np.uint8)


def make_tile_png(blueness, seed=0, size_px=SIZE_PX):
    """Return `make_tile_pixels` encoded as PNG."""
    file = io.BytesIO()
    Image.fromarray(make_tile_pixels(blueness, seed, size_px)).save(file, "PNG")
    return file.getvalue()


def write_labelled_directory(directory, count, seed=0, size_px=SIZE_PX):
    """Write `count` distinct tiles, every third one positive, in a subdirectory for each label."""
    for index in range(count):
        is_positive = index % 3 == 0
        path = Path(directory, LABELS[is_positive], f"{index:05}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        blueness = (0.5 + index % 11 / 20) * (1 if is_positive else -1)
        path.write_bytes(make_tile_png(blueness, [seed, index], size_px))
    return Path(directory)
