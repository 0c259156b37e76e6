import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from demur_core.errors import ImageError, ModelError
from demur_scoring.engines import factory
from demur_scoring.engines.torch_engine import (
    TorchEngine,
    cast_feature_weights,
    select_invariant_batch_sizes,
)
from demur_scoring.export.quantization import convert_to_fp16
from demur_scoring.images.input_format import InputFormat
from demur_scoring.model.config import Architecture
from demur_scoring.model.reference_check import make_reference_input
from demur_scoring.networks.classifier import Classifier, build_network
from demur_scoring.scorer import Scorer
from tests.support.models import make_model, make_tile_png

HAS_GPU = torch.cuda.is_available()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="no GPU"))]
LIST_MODULES_SCRIPT = """
import sys
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer
Scorer(Model.load(sys.argv[1]), sys.argv[2])
print(*[name for name, module in sys.modules.items() if module])
"""


def test_cpu_scorer_imports_neither_torch_nor_telemetry(tmp_path):
    model = make_model(tmp_path / "model")
    # A stub that comes first on the path, so that even a failure here sends nothing.
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('telemetry was imported')")
    path = os.pathsep.join([str(tmp_path), *sys.path])

    def run_python(*arguments):
        command = [sys.executable, "-c", *arguments]
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    assert "telemetry was imported" in run_python("import openvino").stderr
    result = run_python(LIST_MODULES_SCRIPT, model.directory, "cpu" if HAS_GPU else "auto")
    assert result.returncode == 0, result.stderr
    module_names = set(result.stdout.split())
    assert "openvino" in module_names
    assert not module_names & {
        "torch",
        "torchvision",
        "timm",
        "scipy",
        "openvino_telemetry",
    }


@pytest.mark.parametrize("kind", ["softmax", "mc-dropout", "margin", "score"])
@pytest.mark.parametrize("device", DEVICES)
def test_torch_batches_agree_with_openvino(tmp_path, device, kind):
    model = make_model(tmp_path, confidence=kind)
    image_count = 300 if device == "cuda" else 70
    images = [
        make_tile_png(2 * index / image_count - 0.99, index) if index % 9 else b"corrupt"
        for index in range(image_count)
    ]
    expected = Scorer(model, "cpu").score_images(images)
    scorer = Scorer(model, engine=TorchEngine(model, device))
    assert 1 < scorer.batch_size < len(images)
    assert not torch.backends.cudnn.allow_tf32
    for score, cpu_score in zip(scorer.score_images(images), expected, strict=True):
        if isinstance(cpu_score, ImageError):
            assert isinstance(score, ImageError)
        else:
            assert score.y_pred == cpu_score.y_pred
            np.testing.assert_allclose(score.confidence, cpu_score.confidence, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_model_has_new_fingerprint_and_batch_invariant_scores(tmp_path, device):
    model = make_model(tmp_path / "fp32", size_px=16)  # fp16 is slow on a CPU.
    fp16_model = convert_to_fp16(model, tmp_path / "fp16", device)
    assert fp16_model.fingerprint != model.fingerprint
    images = [make_tile_png(index / 6 - 0.9, index, size_px=16) for index in range(12)]
    scorer = Scorer(fp16_model, device)
    batch_scores = scorer.score_images(images)
    assert batch_scores == [scorer.score_images([image])[0] for image in images]
    assert not any(score.reason for score in batch_scores)
    fp16_confidences = [score.confidence for score in batch_scores]
    fp32_confidences = [score.confidence for score in Scorer(model).score_images(images)]
    assert fp16_confidences != fp32_confidences
    np.testing.assert_allclose(fp16_confidences, fp32_confidences, atol=0.02)


def test_reference_check_covers_every_batch_size(tmp_path, monkeypatch):
    class BatchDependentEngine(TorchEngine):
        def infer(self, images):
            outputs = super().infer(images)
            return replace(outputs, logits=outputs.logits + np.float32(len(images) == 16))

    model = make_model(tmp_path)
    monkeypatch.setattr(factory, "create_engine", lambda *_: BatchDependentEngine(model, "cpu"))
    with pytest.raises(ModelError, match="does not reproduce"):
        Scorer(model, "cpu")


def test_reference_check_detects_bf16_rounding(tmp_path):
    model = make_model(tmp_path)
    engine = TorchEngine(model, "cpu")
    model.reference.verify_engine(engine.infer, InputFormat(32, 32), "fp32")

    def infer_in_bf16(pixels):
        outputs = engine.infer(pixels)
        return replace(outputs, logits=torch.from_numpy(outputs.logits).bfloat16().float().numpy())

    with pytest.raises(ModelError, match="bf16 does not reproduce"):
        model.reference.verify_engine(infer_in_bf16, InputFormat(32, 32), "bf16")


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_cuda_fails_without_gpu(tmp_path):
    model = make_model(tmp_path)
    assert Scorer(model).device == "cpu"
    with pytest.raises(ModelError, match="GPU"):
        Scorer(model, "cuda")


def test_batch_sizes_that_change_any_bit_are_excluded():
    def compute_features(pixels):
        features = pixels.clone()
        if len(pixels) == 8:
            features[-1] += 2**-10  # Only at the last index.
        if len(pixels) == 1:
            features[pixels == 3] += 2**-10  # Only for the last probe image.
        return features

    probe = torch.arange(4.0)[:, None]
    assert select_invariant_batch_sizes(compute_features, probe, (1, 2, 8, 64), 41) == (2, 41, 64)


@pytest.mark.parametrize("architecture", ["small-cnn", "resnet18", "timm/test_vit"])
@pytest.mark.parametrize("device", DEVICES)
def test_casting_weights_in_advance_is_bit_identical(device, architecture):
    size_px = 160 if "vit" in architecture else 32
    network = build_network(Architecture(name=architecture), size_px)
    classifier = Classifier(network, "softmax", (0.5,) * 3, (0.25,) * 3).to(device)
    pixels = torch.from_numpy(make_reference_input(InputFormat(size_px, size_px), 3)).to(device)

    def compute_logits():
        with torch.autocast(device, torch.float16, cache_enabled=False):
            features = classifier.forward_features(pixels)
        return classifier.forward_head(features.float())

    with torch.no_grad():
        expected = compute_logits()
        cast_feature_weights(classifier, pixels)
        assert {weight.dtype for weight in classifier.parameters()} == {torch.half, torch.float}
        assert compute_logits().equal(expected)
