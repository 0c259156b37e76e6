from pathlib import Path

import numpy as np
import pytest
import torch

from demur_scoring.engines.factory import create_engine
from demur_scoring.engines.openvino_engine import find_tap_weight_names
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.export.exporter import save_model
from demur_scoring.model.artifact import Model
from demur_scoring.model.config import Architecture
from demur_scoring.networks.classifier import Classifier, build_network
from tests.support.models import make_model_config, make_tile_pixels

RELEASED_MODELS = Path(__file__).parents[2] / "released" / "0.1.0" / "models"


def compute_embeddings(model):
    """Return the embeddings of three tiles on the OpenVINO engine and on the torch engine."""
    tiles = [make_tile_pixels(index - 1, index, model.preprocessing.size_px) for index in range(3)]
    engine = create_engine(model, "cpu", 1)
    single = np.concatenate([engine.infer([tile]).embedding for tile in tiles])
    return single, TorchEngine(model, "cpu").infer(tiles).embedding


@pytest.mark.parametrize(
    ("name", "cut_after", "size_px", "layers"),
    [
        ("torchvision/resnet18", "layer2", 32, ["layer1.0.", "layer2.0."]),
        ("timm/test_vit", None, 160, ["blocks.0.attn.qkv.", "blocks.1.attn.qkv."]),
    ],
)
def test_engines_agree_on_early_embedding(tmp_path, name, cut_after, size_px, layers):
    architecture = Architecture(name=name, cut_after=cut_after)
    config = make_model_config(size_px=size_px).model_copy(update={"architecture": architecture})
    torch.manual_seed(0)
    network = build_network(architecture, size_px)
    model = save_model(Classifier(network, "softmax", (0.5,) * 3, (0.25,) * 3), config, tmp_path)
    for weight_name, layer in zip(find_tap_weight_names(model), layers, strict=True):
        assert weight_name.startswith(f"network.body.{layer}")
    single, batched = compute_embeddings(model)
    assert single.shape == (3, 128)
    np.testing.assert_allclose(single, batched, atol=1e-4)
    assert np.abs(single[0] - single[2]).max() > 0.01


def test_released_models_have_embedding():
    model = Model.load(RELEASED_MODELS / "softmax")
    single, batched = compute_embeddings(model)
    assert single.shape == (3, 20)
    np.testing.assert_allclose(single, batched, atol=1e-4)
    int8_model = Model.load(RELEASED_MODELS / "int8")
    tile = make_tile_pixels(0, 0, int8_model.preprocessing.size_px)
    assert create_engine(int8_model, "cpu", 1).infer([tile]).embedding.shape == (1, 20)
