"""Imported graphs in the torch engine, against torch itself and onnx's reference evaluator."""

import pickle

import numpy as np
import onnx
import pytest
import timm
import torch

from demur_core.errors import ModelError
from demur_scoring.engines import factory
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.engines.torch_graph import TorchGraph
from demur_scoring.engines.torch_operators import UnsupportedOperatorError
from demur_scoring.export.module_import import import_module
from demur_scoring.export.onnx_import import import_onnx
from demur_scoring.export.options import ImportOptions
from tests.support.models import LABELS, make_tile_pixels
from tests.support.onnx_models import (
    MEAN,
    STD,
    evaluate_onnx,
    make_onnx_classifier,
    normalize_images,
)

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
OPTIONS = ImportOptions(labels=LABELS, size_px=32, mean=MEAN, std=STD)
PIXELS = np.stack([make_tile_pixels(blueness, 1) for blueness in (-0.8, 0.1, 0.7)])
NETWORKS = {
    "vit_tiny_patch16_224": {"img_size": 32, "depth": 2, "embed_dim": 24, "init_values": 0.5},
    "test_resnet": {},
    "test_efficientnet": {},
}


def define(**constants):
    """Return the ONNX text of constants: a list is an int64 vector, and a number a float."""
    values = {
        name: f"int64[{len(value)}] {{{str(value)[1:-1]}}}"
        if isinstance(value, list)
        else f"float {{{value}}}"
        for name, value in constants.items()
    }
    return (
        " ".join(f"{name} = Constant <value = {value}> ()" for name, value in values.items()) + " "
    )


WINDOW = "kernel_shape = [3, 3], strides = [2, 2]"
CHANNELS = "v = Constant <value = float[3] {0.5, 1, 2}> () "
PREFIXES = [
    f"x = MaxPool <{WINDOW}, ceil_mode = 1> (image)",
    f'x = MaxPool <{WINDOW}, auto_pad = "SAME_UPPER"> (image)',
    f"x = AveragePool <{WINDOW}, pads = [1, 1, 1, 1], ceil_mode = 1> (image)",
    f"x = AveragePool <{WINDOW}, pads = [1, 1, 1, 1], count_include_pad = 1> (image)",
    define(s=[3, 1, 3, 3])
    + "w = ConstantOfShape <value = float[1] {0.1}> (s) "
    + f'x = Conv <{WINDOW}, group = 3, auto_pad = "SAME_UPPER"> (image, w)',
    define(p=[0, 0, 1, 2, 0, 0, 3, 4], k=2)
    + 'q = Pad(image, p, k) x = Pad <mode="reflect"> (q, p)',
    define(i=[-2, 1], j=[-99, 30], k=[3, 2], s=[-2, 3]) + "x = Slice(image, i, j, k, s)",
    define(s=[1, 2]) + "p, q = Split <axis = 1> (image, s) x = Concat <axis = 1> (q, p)",
    define(i=[-1, 0, 0]) + "x = Gather <axis = 1> (image, i)",
    CHANNELS + "x = BatchNormalization(image, v, v, v, v)",
    CHANNELS + "x = InstanceNormalization(image, v, v)",
    CHANNELS + "x = GroupNormalization <num_groups = 1> (image, v, v)",
    define(i=[3])
    + "n = ReduceL2(image, i) m = ReduceMin(image, i) q = Div(image, n) x = Add(q, m)",
    define(k=0.5) + "q = Greater(image, k) p = Erf(image) x = Where(q, p, image)",
    define(i=-0.5, k=0.7) + "p = Clip(image, i, k) q = HardSwish(p) x = Elu <alpha = 0.5> (q)",
    'p = Gelu <approximate = "tanh"> (image) q = LeakyRelu(p) r = Selu(q) x = Mish(r)',
    'x = Einsum <equation = "nchw->ncwh"> (image)',
    "x = Attention(image, image, image)",
]


def import_graph(tmp_path, prefix):
    proto = make_onnx_classifier(prefix=prefix, opset=23)
    onnx.save(proto, tmp_path / "net.onnx")
    return proto, import_onnx(tmp_path / "net.onnx", OPTIONS, tmp_path / "model")


def assert_engines_match(model, expected_logits):
    cpu_engine = factory.create_verified_engine(model, "cpu", 1)
    rows = [cpu_engine.infer([pixels]).to_array(with_embedding=True)[0] for pixels in PIXELS]
    assert np.array(rows)[:, :2] == pytest.approx(expected_logits, abs=2e-5)
    for device in DEVICES:
        outputs = TorchEngine(model, device).infer(PIXELS)
        assert outputs.embedding is not None
        assert outputs.to_array(with_embedding=True) == pytest.approx(np.array(rows), abs=2e-5)
    # A tensor on this device has no values, so any read by the host fails, as in a CUDA graph.
    graph = TorchGraph(model)
    graph.load_weights("meta")
    assert graph.forward(torch.tensor(PIXELS, device="meta")).shape == (3, len(rows[0]))


@pytest.mark.parametrize("prefix", PREFIXES, ids=range(len(PREFIXES)))
def test_operator_matches_reference_evaluator(tmp_path, prefix):
    proto, model = import_graph(tmp_path, prefix)
    assert_engines_match(model, evaluate_onnx(proto, normalize_images(PIXELS)))


@pytest.mark.parametrize("name", NETWORKS)
def test_exported_network_matches_torch(tmp_path, name):
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=2, **NETWORKS[name]).eval()
    torch.nn.init.normal_(network.get_classifier().weight, std=0.3)
    logits = network(torch.tensor(normalize_images(PIXELS))).detach().numpy()
    assert_engines_match(import_module(network, OPTIONS, tmp_path), logits)


def test_export_that_differs_from_module_is_refused(tmp_path):
    class BranchingNetwork(torch.nn.Module):
        def forward(self, images):
            logits = images.mean(dim=(2, 3))[:, :2]
            return -logits if images.std() > 0 else logits

    with pytest.raises(ModelError, match="does not reproduce the network's outputs"):
        import_module(BranchingNetwork(), OPTIONS, tmp_path / "model")
    assert not list(tmp_path.iterdir())


INTEGER_DIVISION = define(k=[2]) + "i = Cast <to = 7> (image) j = Div(i, k) x = Cast <to = 1> (j)"


@pytest.mark.parametrize(
    ("prefix", "name"), [("x = Atan(image)", "Atan"), (INTEGER_DIVISION, "Divide")]
)
def test_unsupported_operator_is_named_and_auto_selects_cpu(
    tmp_path, monkeypatch, caplog, prefix, name
):
    _, model = import_graph(tmp_path, prefix)
    with pytest.raises(UnsupportedOperatorError, match=name) as raised:
        TorchEngine(model, "cuda")
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)  # For the workers.
    monkeypatch.setattr(factory, "get_cuda_unavailable_reason", lambda: None)
    assert factory.create_verified_engine(model, "auto", 1).device == "cpu"
    assert f"The GPU is not used: the model's operator {name}" in caplog.text
