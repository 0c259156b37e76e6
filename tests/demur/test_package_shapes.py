"""One-channel, non-square and cropping models: packaged, compared with torch, certified, served."""

import io
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from scipy.special import softmax
from torch import nn
from torchvision import transforms

from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.export.quantization import quantize_model
from demur_scoring.file_scorer import FileScorer
from demur_scoring.images.scan import scan_image_files
from demur_scoring.model.artifact import Model
from demur_scoring.network_input import NetworkInputScorer, encode_network_input
from demur_scoring.scorer import Scorer
from tests.demur.cli_runner import run_demur
from tests.support.images import encode_dicom, encode_with_pillow, make_dicom_dataset
from tests.support.models import make_tile_pixels
from tests.support.onnx_models import evaluate_onnx, make_onnx_classifier
from tests.support.radiographs import make_radiograph, resize_intensity
from tests.support.server import Server

LABELS = ("normal", "tumor")
IMAGE_COUNT = 60
IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
normalize_rgb = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class ReferenceCnn(nn.Module):
    """`small-cnn` as its authors wrote it."""

    def __init__(self, channel_count):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(channel_count, 20, 4, 1, 1), nn.Conv2d(20, 32, 4, 1, 1)
        self.fc1, self.fc2 = nn.Linear(512, 64), nn.Linear(64, 2)

    def forward(self, images):
        for convolution in (self.conv1, self.conv2):
            images = nn.functional.max_pool2d(convolution(images).relu(), 2)
        return self.fc2(self.fc1(nn.functional.adaptive_avg_pool2d(images, 4).flatten(1)).relu())


def make_onnx_network(channel_count):
    layers = nn.Conv2d(channel_count, 8, 3, 2), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))


def make_radiograph_case(index):
    """Return the file and the intensity of a radiograph. Sizes, shapes and formats vary."""
    shape = 60 + 37 * (index % 7), 110 + 11 * (index % 3)
    samples = make_radiograph(index, *shape, brightness=0.35 + 0.3 * (index % 2))
    dataset = make_dicom_dataset(4095 - samples, "MONOCHROME1", 12, PixelSpacing=[0.14, 0.14])
    return encode_dicom(dataset) if index % 3 else encode_with_pillow(samples), samples / 4095


def make_tile_case(index):
    pixels = make_tile_pixels(index % 2 - 0.5, index, 61)[: 50 + index % 9]
    return encode_with_pillow(pixels), Image.fromarray(pixels)


def compose(*steps):
    return transforms.Compose([*steps, transforms.ToTensor(), normalize_rgb])


def normalize_radiograph(intensity):
    return (resize_intensity(intensity, 40, 32) - 0.5) / 0.25


GREY_OPTIONS = ("--mean", 0.5, "--std", 0.25, "--bit-depth", 12)
SMALL_CNN = ("--architecture", "small-cnn")
BICUBIC = transforms.InterpolationMode.BICUBIC
# The file's suffix, the images, the user's transform, and the options of `demur package`.
CASES = {
    "one-channel-onnx": (".onnx", make_radiograph_case, normalize_radiograph, GREY_OPTIONS),
    "one-channel-checkpoint": (
        ".pth",
        make_radiograph_case,
        normalize_radiograph,
        (*SMALL_CNN, "--size", "32x40", *GREY_OPTIONS),
    ),
    "grey-in-three-channels": (
        ".onnx",
        make_radiograph_case,
        lambda intensity: normalize_rgb(resize_intensity(intensity, 32, 32).repeat(3, 1, 1)),
        (*IMAGENET, "--greyscale", "--bit-depth", 12),
    ),
    "non-square": (
        ".pth",
        make_tile_case,
        compose(transforms.Resize((32, 40))),
        (*SMALL_CNN, "--size", "40x32", *IMAGENET),
    ),
    "bicubic-crop": (
        ".onnx",
        make_tile_case,
        compose(transforms.Resize(37, BICUBIC), transforms.CenterCrop(32)),
        ("--resize", 37, "--interpolation", "bicubic", *IMAGENET),
    ),
}


def write_images(directory, make_case, count=IMAGE_COUNT):
    """Return the paths, and the images as the user's pipeline loads them."""
    paths, images = [], []
    for index in range(count):
        content, image = make_case(index)
        suffix = ".png" if content.startswith(b"\x89PNG") else ".dcm"
        paths.append(directory / LABELS[index % 2] / f"{index}{suffix}")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        paths[-1].write_bytes(content)
        images.append(image)
    return paths, images


def write_source(directory, name, count=IMAGE_COUNT):
    """Train the network of a case. Return its file, the images' paths and torch's probabilities."""
    suffix, make_case, transform, _ = CASES[name]
    paths, images = write_images(directory / "images", make_case, count)
    batch, source = torch.stack([transform(image) for image in images]), directory / f"net{suffix}"
    torch.manual_seed(0)
    network = (make_onnx_network if suffix == ".onnx" else ReferenceCnn)(batch.shape[1])
    optimizer = torch.optim.Adam(network.parameters(), 0.03 if suffix == ".onnx" else 0.001)
    for _ in range(15):  # Smoothed labels keep the probabilities sensitive to the input.
        optimizer.zero_grad()
        logits, y_true = network(batch[:12]), torch.arange(12) % 2
        nn.functional.cross_entropy(logits, y_true, label_smoothing=0.4).backward()
        optimizer.step()
    if suffix == ".onnx":
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(network, (batch[:1],), source, dynamo=False)
    else:
        torch.save(network.state_dict(), source)
    return source, paths, network(batch).softmax(1)[:, 1].detach().numpy()


def run_package(source, *options):
    labels, output_directory = ",".join(LABELS), source.parent / "model"
    return run_demur("package", source, "--labels", labels, *options, "--out", output_directory)


def load_packaged_model(source, *options):
    result = run_package(source, *options)
    assert result.exit_code == 0, result.stderr
    return Model.load(source.parent / "model")


def get_probabilities(scores):
    return [score.confidence if score.y_pred else 1 - score.confidence for score in scores]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.mark.parametrize("name", CASES)
def test_probabilities_equal_torch_and_model_is_certified_and_served(tmp_path, server, name):
    source, paths, expected = write_source(tmp_path, name)
    model = load_packaged_model(source, *CASES[name][3])
    contents = [path.read_bytes() for path in paths]
    for engine in (None, TorchEngine(model, "cpu")):
        scores = Scorer(model, "cpu", engine=engine).score_images(contents)
        np.testing.assert_allclose(get_probabilities(scores), expected, atol=1e-5)

    result = run_demur(
        *("calibrate", "--model", model.directory, "--images", tmp_path / "images"),
        *("--unit", "image", "--target", "risk<=0.3", "--out", tmp_path / "certificate.json"),
        DEMUR_HOME=str(tmp_path / "home"),
    )
    assert result.exit_code == 0, result.stderr
    archive = Path(shutil.make_archive(tmp_path / "model", "zip", model.directory))
    certificate, post = json.loads((tmp_path / "certificate.json").read_text()), server.http.post
    post("/v1/admin/models", files={"model": archive.read_bytes()}).raise_for_status()
    post("/v1/admin/certificates", json=certificate).raise_for_status()
    post(f"/v1/admin/certificates/{certificate['id']}/activate").raise_for_status()
    index = int(expected.argmax())
    decision = post("/v1/predict", content=contents[index]).json()
    assert (decision["decision"], decision["model"]) == ("tumor", model.fingerprint)
    assert decision["confidence"] == pytest.approx(expected[index], abs=1e-5)
    if name == "one-channel-onnx":
        samples = np.rint(make_radiograph_case(index)[1] * 4095).astype(int)
        tensor = {"name": "x", "datatype": "UINT16", "shape": [1, *samples.shape, 1]}
        body = {"inputs": [tensor | {"data": samples.tolist()}]}
        outputs = post("/v2/models/demur/infer", json=body).raise_for_status().json()["outputs"]
        confidences = next(output["data"] for output in outputs if output["name"] == "confidence")
        assert confidences == [decision["confidence"]]
        preview = post("/v1/previews", content=encode_with_pillow(samples.astype(np.uint16)))
        assert np.array_equal(Image.open(io.BytesIO(preview.content)).convert("L"), samples >> 4)


@pytest.mark.parametrize(
    ("name", "options", "fix"),
    [
        ("one-channel-onnx", GREY_OPTIONS[:4], "--bit-depth 12"),
        ("bicubic-crop", ("--resize", 37, *IMAGENET), "--interpolation bicubic"),
    ],
)
def test_expected_scores_name_the_missing_option(tmp_path, name, options, fix):
    source, paths, expected = write_source(tmp_path, name, 12)
    rows = (f"{path},{value}\n" for path, value in zip(paths, expected, strict=True))
    (tmp_path / "expected.csv").write_text("path,probability\n" + "".join(rows))
    result = run_package(source, *options, "--expected-scores", tmp_path / "expected.csv")
    assert result.exit_code == 1
    assert fix in result.stderr


def test_uint8_nhwc_graph_gets_rounded_grey_at_its_own_size(tmp_path):
    prefix = (
        "f = Cast <to = 1> (image) s = Constant <value = float {255}> () g = Div(f, s) "
        "t = Transpose <perm = [0, 3, 1, 2]> (g) x = Concat <axis = 1> (t, t, t)"
    )
    proto, source = make_onnx_classifier("uint8[N,40,32,1]", prefix), tmp_path / "net.onnx"
    source.write_bytes(proto.SerializeToString())
    assert "32x40 px (WIDTHxHEIGHT)" in run_package(source, "--size", "32x48").stderr
    model = load_packaged_model(source, "--size", "40x32")
    assert model.preprocessing.input_format == (40, 32, 1, "float32")
    samples = make_radiograph(0, 40, 32, bit_depth=16)
    logits = evaluate_onnx(proto, np.rint(samples / 257).astype(np.uint8)[None, ..., None])
    for engine in (None, TorchEngine(model, "cpu")):
        scores = Scorer(model, "cpu", engine=engine).score_images([encode_with_pillow(samples)])
        np.testing.assert_allclose(get_probabilities(scores), softmax(logits, 1)[:, 1], atol=1e-6)


def make_one_channel_resnet():
    network = torchvision.models.resnet18(num_classes=2)
    network.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    return network


@pytest.mark.parametrize(
    ("architecture", "make_network"),
    [
        ("resnet18", make_one_channel_resnet),
        ("timm/test_resnet", lambda: timm.create_model("test_resnet", in_chans=1, num_classes=2)),
    ],
)
def test_one_channel_backbone_equals_its_library(tmp_path, architecture, make_network):
    torch.manual_seed(0)
    network, (content, intensity) = make_network().eval(), make_radiograph_case(1)
    torch.save(network.state_dict(), tmp_path / "net.pth")
    options = ("--architecture", architecture, "--size", "32x40", *GREY_OPTIONS)
    scorer = Scorer(load_packaged_model(tmp_path / "net.pth", *options), "cpu")
    expected = network(normalize_radiograph(intensity)[None]).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(get_probabilities(scorer.score_images([content])), expected, 1e-5)


def test_float_input_survives_int8_and_storage(tmp_path):
    source, paths, expected = write_source(tmp_path, "one-channel-checkpoint", 12)
    model = load_packaged_model(source, *CASES["one-channel-checkpoint"][3])
    int8_model = quantize_model(model, scan_image_files(paths), tmp_path / "int8")
    int8_scores = FileScorer(int8_model, "cpu").score_files(paths)
    np.testing.assert_allclose(get_probabilities(int8_scores), expected, atol=0.01)

    scorer = FileScorer(model, "cpu")
    inputs = {path.name: encode_network_input(scorer.scorer, path.read_bytes()) for path in paths}
    stored_scores = NetworkInputScorer(model, "cpu", inputs.__getitem__).score_files(paths)
    assert stored_scores == scorer.score_files(paths)


def test_training_on_radiographs_gives_one_channel_model(tmp_path):
    paths, _ = write_images(
        tmp_path / "images", lambda index: make_radiograph_case(6 * index + 4 + index % 2)
    )
    result = run_demur(
        *("train", "--images", tmp_path / "images", "--labels", ",".join(LABELS), "--size", 24),
        *("--unit", "image", "--epochs", 8, "--learning-rate", 0.003, "--schedule", "cosine"),
        *("--augment", "--augmentations", "scale", "--out", tmp_path / "model"),
        DEMUR_HOME=str(tmp_path / "home"),
    )
    assert result.exit_code == 0, result.stderr
    model = Model.load(tmp_path / "model")
    assert model.preprocessing.input_format == (24, 24, 1, "float32")
    assert model.preprocessing.spacing_um_px is None
    scores = FileScorer(model, "cpu").score_files(paths)
    assert not any(score.reason for score in scores)
    assert [score.y_pred for score in scores] == [0, 1] * (IMAGE_COUNT // 2)
    assert sum(score.image_hash in model.training_hashes for score in scores) == IMAGE_COUNT // 3
