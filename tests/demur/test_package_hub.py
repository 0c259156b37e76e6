"""Hugging Face models, encoders with a head, trainers' checkpoints and in-memory modules."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from timm.models._hub import save_for_hf
from torch import nn
from torchvision import transforms

import demur
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer
from demur_scoring.training.linear_probe import fit_logistic_regression
from tests.demur.cli_runner import run_demur
from tests.support.models import LABELS, write_labelled_directory
from tests.support.server import Server

VIT_ARGUMENTS = {"img_size": 32, "depth": 1, "embed_dim": 12, "init_values": 0.5}
VIT_NAME = "vit_tiny_patch16_224"
VIT_OPTIONS = (
    *("--architecture", f"timm/{VIT_NAME}", "--size", 32, "--mean", 0.5, "--std", 0.25),
    *(f"--architecture-argument={name}={value}" for name, value in VIT_ARGUMENTS.items()),
)
LABEL_OPTIONS = ("--labels", ",".join(LABELS))
TRANSFORMER_SIZES = {
    "hidden_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "patch_size": 8,
    "initializer_range": 0.2,
}
PLAIN_TRANSFORM = transforms.Compose(
    [transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
)


class AttributeDict(dict):
    """Like the class of Lightning's hyperparameters."""


class FileCreatingPickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Tiles:
    """Labelled tiles that are not square, so that a resize and a crop both matter."""

    def __init__(self, directory):
        self.directory = write_labelled_directory(directory, 60, size_px=48)
        self.paths = sorted(directory.glob("*/*.png"))
        self.y_true = torch.tensor([path.parent.name == LABELS[1] for path in self.paths])
        self.images = [Image.fromarray(np.array(Image.open(path))[:41]) for path in self.paths]
        for path, image in zip(self.paths, self.images, strict=True):
            image.save(path)

    def transform(self, transform):
        return torch.stack([transform(image) for image in self.images])

    def process(self, processor):
        return processor(self.images, return_tensors="pt")["pixel_values"]

    def fit_layer(self, layer, embeddings):
        """Make the last output of `layer` separate the classes, without saturating."""
        means = [embeddings[self.y_true == label].mean(dim=0) for label in (0, 1)]
        direction = 3 * (means[1] - means[0]) / (means[1] - means[0]).square().sum()
        layer.weight.zero_()[-1] = direction
        layer.bias.zero_()[-1] = np.log(len(layer.bias)) - direction @ (means[0] + means[1]) / 2
        return layer

    def fit_classifier(self, layer, forward):
        """Fit `layer`, the last of `forward`, and return the probabilities of its last output."""
        inputs = []
        with layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            forward()
        self.fit_layer(layer, inputs[0])
        return forward().softmax(dim=1)[:, -1]


def write_timm_classifier(directory, tiles):
    network = timm.create_model(VIT_NAME, num_classes=3, **VIT_ARGUMENTS).eval()
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": (0.6, 0.4, 0.5)}
    data_config = timm.data.resolve_model_data_config(network)
    images = tiles.transform(timm.data.create_transform(**data_config))
    expected = tiles.fit_classifier(network.head, partial(network, images))
    config = {"label_names": ["fat", "stroma", "tumor"]}
    save_for_hf(network, directory, config, VIT_ARGUMENTS, safe_serialization=True)
    return (directory, "--positive", "tumor"), expected


def write_transformers_classifier(directory, tiles, labels=LABELS):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(labels))
    )
    network = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.9)
    images = tiles.process(processor)
    expected = tiles.fit_classifier(network.classifier[1], lambda: network(images).logits)
    network.save_pretrained(directory)
    processor.save_pretrained(directory)
    return (directory,), expected


def write_dinov2_encoder(directory):
    config = transformers.Dinov2Config(image_size=48, **TRANSFORMER_SIZES)
    encoder = transformers.Dinov2Model(config).eval()
    processor = transformers.BitImageProcessorPil(size={"shortest_edge": 37}, crop_size=32)
    encoder.save_pretrained(directory)
    processor.save_pretrained(directory)
    return encoder, processor


def write_dinov2_with_head(directory, tiles):
    encoder, processor = write_dinov2_encoder(directory)
    tokens = encoder(tiles.process(processor)).last_hidden_state
    embeddings = torch.cat([tokens[:, 0], tokens[:, 1:].mean(dim=1)], dim=1)
    head = tiles.fit_layer(nn.Linear(24, 1), embeddings)
    np.savez(directory / "head.npz", weight=head.weight.double().numpy(), bias=head.bias.numpy())
    options = ("--head", directory / "head.npz", "--pooling", "cls+mean", *LABEL_OPTIONS)
    return (directory, *options), head(embeddings).sigmoid()[:, 0]


def write_vit_without_pooler(directory, tiles):
    config = transformers.ViTConfig(image_size=32, intermediate_size=16, **TRANSFORMER_SIZES)
    encoder = transformers.ViTModel(config, add_pooling_layer=False).eval()
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    embeddings = encoder(tiles.process(processor)).last_hidden_state[:, 0]
    head = tiles.fit_layer(nn.Linear(12, 2), embeddings)
    encoder.save_pretrained(directory)
    processor.save_pretrained(directory)
    torch.save(nn.Sequential(head).state_dict(), directory / "head.pt")
    options = ("--head", directory / "head.pt", *LABEL_OPTIONS)
    return (directory, *options), head(embeddings).softmax(dim=1)[:, 1]


def write_timm_encoder_checkpoint(directory, tiles):
    encoder = timm.create_model(VIT_NAME, num_classes=0, **VIT_ARGUMENTS).eval()
    embeddings = encoder(tiles.transform(PLAIN_TRANSFORM))
    head = tiles.fit_layer(nn.Linear(12, 2), embeddings)
    torch.save(encoder.state_dict(), directory / "encoder.bin")
    safetensors.torch.save_file(head.state_dict(), directory / "head.safetensors")
    options = ("--head", directory / "head.safetensors", *VIT_OPTIONS, *LABEL_OPTIONS)
    return (directory / "encoder.bin", *options), head(embeddings).softmax(dim=1)[:, 1]


def write_lightning_checkpoint(directory, tiles):
    encoder = timm.create_model(VIT_NAME, num_classes=0, **VIT_ARGUMENTS).eval()
    head, images = nn.Linear(12, 2), tiles.transform(PLAIN_TRANSFORM)
    expected = tiles.fit_classifier(head, lambda: head(encoder(images)))
    layers = {
        "backbone": nn.ModuleDict({"_orig_mod": encoder}),
        "classifier": head,
        "criterion": nn.CrossEntropyLoss(torch.ones(2)),
    }
    checkpoint = {
        "state_dict": nn.ModuleDict(layers).state_dict(),
        "optimizer_states": [torch.optim.Adam(head.parameters()).state_dict()],
        "hyper_parameters": AttributeDict(
            options=argparse.Namespace(data=Path("tiles")),
            best_score=np.float64(0.9),
            class_counts=np.arange(2),
            callback=FileCreatingPickle(directory / "ran"),
        ),
    }
    torch.save(checkpoint, directory / "last.ckpt")
    return (directory / "last.ckpt", *VIT_OPTIONS, *LABEL_OPTIONS), expected


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return Tiles(tmp_path_factory.mktemp("tiles"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def source_directory(tmp_path):
    """An empty directory. The test runs with seeded weights and without gradients."""
    torch.manual_seed(0)
    (directory := tmp_path / "my source#1").mkdir()
    with torch.no_grad():
        yield directory


def run_package(tmp_path, *arguments):
    return run_demur("package", *arguments, "--out", tmp_path / "model")


def load_packaged_model(tmp_path, *arguments):
    result = run_package(tmp_path, *arguments)
    assert result.exit_code == 0, result.stderr
    return Model.load(tmp_path / "model")


def assert_refused(tmp_path, cause, *arguments):
    result = run_package(tmp_path, *arguments)
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert not [path for path in tmp_path.iterdir() if path.name.startswith((".", "model"))]


def assert_probabilities_match(model, tiles, expected):
    assert model.labels == LABELS
    assert expected.max() - expected.min() > 0.3
    contents = [path.read_bytes() for path in tiles.paths[::6]]
    for engine in (None, TorchEngine(model, "cpu")):
        scores = Scorer(model, "cpu", engine=engine).score_images(contents)
        actual = [score.confidence if score.y_pred else 1 - score.confidence for score in scores]
        np.testing.assert_allclose(actual, expected[::6], atol=1e-4)


def certify_and_serve(model, tiles, expected, server):
    path = model.directory.with_name("certificate.json")
    result = run_demur(
        *("calibrate", "--model", model.directory, "--images", tiles.directory),
        *("--unit", "image", "--target", "risk<=0.3", "--out", path),
        DEMUR_HOME=str(path.with_name("home")),
    )
    assert result.exit_code == 0, result.stderr
    archive = Path(shutil.make_archive(model.directory, "zip", model.directory))
    certificate, post = json.loads(path.read_text()), server.http.post
    post("/v1/admin/models", files={"model": archive.read_bytes()}).raise_for_status()
    post("/v1/admin/certificates", json=certificate).raise_for_status()
    post(f"/v1/admin/certificates/{certificate['id']}/activate").raise_for_status()
    decision = post("/v1/predict", content=tiles.paths[expected.argmax()].read_bytes()).json()
    assert (decision["decision"], decision["model"]) == ("tumor", model.fingerprint)
    assert decision["confidence"] == pytest.approx(expected.max().item(), abs=1e-4)


@pytest.mark.parametrize(
    "write_source",
    [
        write_timm_classifier,
        write_transformers_classifier,
        write_dinov2_with_head,
        write_vit_without_pooler,
        write_timm_encoder_checkpoint,
        write_lightning_checkpoint,
    ],
)
def test_source_matches_its_framework_and_is_certified_and_served(
    tmp_path, source_directory, tiles, server, write_source
):
    arguments, expected = write_source(source_directory, tiles)
    model = load_packaged_model(tmp_path, *arguments)
    assert not (source_directory / "ran").exists()
    shutil.rmtree(source_directory)
    assert_probabilities_match(model, tiles, expected)
    certify_and_serve(model, tiles, expected, server)


def test_module_is_packaged_from_python_and_left_unchanged(source_directory, tiles, server):
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    network = nn.Sequential(*layers, nn.Dropout(), nn.Linear(4, 2)).eval()
    expected = tiles.fit_classifier(network[-1], partial(network, tiles.transform(PLAIN_TRANSFORM)))
    network.train()[1].eval()
    options = {"labels": LABELS, "size_px": 32, "mean": [0.5] * 3, "std": [0.25] * 3}
    model = demur.package(nn.DataParallel(network), source_directory / "model", **options)
    assert [layer.training for layer in network] == [True, False, True, True, True, True]
    assert_probabilities_match(model, tiles, expected)
    certify_and_serve(model, tiles, expected, server)
    copied = demur.package(network.double(), source_directory / "double", **options)
    assert (copied.fingerprint, network[0].weight.dtype) == (model.fingerprint, torch.float64)
    with pytest.raises(demur.BadInput, match=r"not a path or a torch\.nn\.Module"):
        demur.package(network.state_dict(), source_directory / "other", **options)


def test_labels_rename_outputs_and_cannot_reorder_them(tmp_path, source_directory, tiles):
    timm_arguments, _ = write_timm_classifier(source_directory / "timm", tiles)
    cause = "'tumor' at index 0, but it is output 2"
    assert_refused(tmp_path, cause, *timm_arguments, "--labels", "tumor,stroma,fat")
    source = source_directory / "transformers"
    write_transformers_classifier(source, tiles, ("Cancer", "other"))
    cause = "'cancer' at index 1, but it is output 0"
    assert_refused(tmp_path, cause, source, "--labels", "normal,cancer")
    model = load_packaged_model(tmp_path, source, "--labels", "tumor,other", "--positive", "tumor")
    assert model.labels == LABELS


def test_hub_name_is_resolved_and_options_override_its_configuration(
    tmp_path, source_directory, tiles, monkeypatch
):
    repository, commit = tmp_path / "cache/models--lab--tumor", "0" * 40
    write_transformers_classifier(repository / "snapshots" / commit, tiles, ("cancer", "normal"))
    (repository / "refs").mkdir()
    (repository / "refs/v1").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    assert_refused(tmp_path, "cannot download 'hf:lab/absent'", "hf:lab/absent")
    assert "torch" not in huggingface_hub.utils.build_hf_headers(token=False)["user-agent"]
    assert_refused(tmp_path, "name the positive one", "hf:lab/tumor@v1")
    options = ("--positive", "cancer", "--size", 64, "--interpolation", "nearest")
    model = load_packaged_model(tmp_path, "hf:lab/tumor@v1", *options)
    assert model.labels == ("non-cancer", "cancer")
    assert (model.preprocessing.resize_px, model.preprocessing.interpolation) == (70, "nearest")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("write_source", [write_timm_classifier, write_transformers_classifier])
def test_damaged_hub_model_is_refused(tmp_path, source_directory, tiles, write_source):
    arguments, _ = write_source(source_directory, tiles)
    weights, config = source_directory / "model.safetensors", source_directory / "config.json"
    content = weights.read_bytes()
    tensors = safetensors.torch.load(content)
    tensors.pop(name := max(name for name in tensors if name.endswith("weight")))
    safetensors.torch.save_file(tensors, weights)
    assert_refused(tmp_path, name, *arguments)
    weights.write_bytes(content[:-100])
    assert_refused(tmp_path, "cannot load", *arguments)
    weights.unlink()
    assert_refused(tmp_path, "cannot load", *arguments)
    torch.save({name: FileCreatingPickle(tmp_path / "ran")}, source_directory / "pytorch_model.bin")
    assert_refused(tmp_path, "cannot load", *arguments)
    assert not (tmp_path / "ran").exists()
    update_json(config, auto_map={"AutoModel": "modeling.Custom"})
    assert_refused(tmp_path, "auto_map", *arguments)
    config.write_text("{")
    assert_refused(tmp_path, "JSONDecodeError", *arguments)
    config.unlink()
    assert_refused(tmp_path, "no config.json", *arguments)


def test_unsupported_encoder_options_are_refused(tmp_path, source_directory, tiles):
    arguments, _ = write_dinov2_with_head(source_directory, tiles)
    assert_refused(tmp_path, "give its head by --head", source_directory, *LABEL_OPTIONS)
    assert_refused(tmp_path, "24 features, but the encoder gives 12", *arguments, "--pooling=cls")
    reserved = "--architecture-argument=checkpoint_path=weights"
    assert_refused(tmp_path, "'checkpoint_path' cannot be set", *arguments, reserved)
    transformers.MobileViTImageProcessorPil(size=37, crop_size=32).save_pretrained(source_directory)
    assert_refused(tmp_path, "give --size, --mean, --std", *arguments)  # It reverses the channels.
    np.savez(source_directory / "head.npz", weight=np.ones((2, 24)), scale=np.ones(24))
    assert_refused(tmp_path, "one linear layer", *arguments)


def test_checkpoint_with_extra_layer_is_refused(tmp_path, source_directory):
    network = timm.create_model(VIT_NAME, num_classes=2, **VIT_ARGUMENTS)
    path = source_directory / "last.ckpt"
    for name in ("head", "projection"):
        torch.save(nn.ModuleDict({"model": network, name: nn.Linear(2, 2)}).state_dict(), path)
        assert_refused(tmp_path, "is not expected", path, *VIT_OPTIONS, *LABEL_OPTIONS)


def test_frozen_backbone_is_trained_certified_and_served(tmp_path, source_directory, tiles, server):
    encoder, processor = write_dinov2_encoder(source_directory)
    images = write_labelled_directory(tmp_path / "images", 60, seed=1, size_px=48)
    for path in images.glob("*/*.png"):
        Image.fromarray(np.array(Image.open(path))[:41]).save(path)
    arguments = (
        *("train", "--images", images, *LABEL_OPTIONS, "--out", tmp_path / "model"),
        *("--architecture", source_directory, "--freeze-backbone"),
    )
    assert "epochs cannot be set" in run_demur(*arguments, "--epochs", 3).stderr
    result = run_demur(*arguments, DEMUR_HOME=str(tmp_path / "home"))
    assert result.exit_code == 0, result.stderr

    def embed_images(images):
        whole_image = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
        pixels = processor(images, return_tensors="pt", **whole_image)["pixel_values"]
        return encoder(pixels).pooler_output.double().numpy()

    rows = (tmp_path / "model/parts/training.csv").read_text().splitlines()[1:]
    paths = [tmp_path / "model/parts" / row.split(",")[0] for row in rows]
    features = embed_images([np.array(Image.open(path)) for path in paths])
    mean, std = features.mean(axis=0), features.std(axis=0, ddof=1)
    std = np.maximum(std, 0.1 * std.mean())
    record = json.loads((tmp_path / "model/training.json").read_text())
    estimator = LogisticRegression(alpha=record["l2_penalty"], class_weight="balanced")
    estimator.fit((features - mean) / std, [path.parent.name == "tumor" for path in paths])
    expected = torch.tensor(
        estimator.predict_proba((embed_images(tiles.images) - mean) / std)[:, 1]
    )
    model = Model.load(tmp_path / "model")
    assert_probabilities_match(model, tiles, expected)
    certify_and_serve(model, tiles, expected, server)


def test_penalty_is_validated_on_whole_units():
    """Labels are random by unit, so a weak penalty wins only if a unit is in two folds."""
    rng = np.random.default_rng(0)
    units = np.repeat(np.arange(30), 5)
    embeddings = torch.tensor(rng.normal(size=(30, 40))[units], dtype=torch.float32)
    fit = partial(fit_logistic_regression, nn.Linear(40, 2), embeddings, units % 2)
    assert fit(units, seed=0) >= 100
    assert fit(np.arange(150), seed=0) <= 1
