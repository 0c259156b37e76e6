import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from torch import nn
from torch.nn import functional

from demur_core.errors import ModelError
from demur_scoring.export.checkpoint_import import import_checkpoint
from demur_scoring.export.options import ImportOptions
from demur_scoring.images.image import DecodedImage
from demur_scoring.scorer import Scorer
from tests.support.models import LABELS, SIZE_PX, make_tile_pixels


class PaperCnn(nn.Module):
    """Appendix D.1, layer by layer, with no rearrangement."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv1 = nn.Conv2d(3, 20, 4, padding=1)
        self.conv2 = nn.Conv2d(20, 32, 4, padding=1)
        self.fc1 = nn.Linear(512, 64)
        self.fc2 = nn.Linear(64, 2)

    def forward(self, x, channel_mask=1, hidden_mask=1):
        x = functional.max_pool2d(self.conv1(x).relu(), 2)
        x = functional.max_pool2d((self.conv2(x) * channel_mask).relu(), 2)
        x = functional.adaptive_avg_pool2d(x, 4).flatten(1)
        return self.fc2((self.fc1(x) * hidden_mask).relu())


def make_options(architecture="small-cnn", size_px=SIZE_PX, labels=LABELS, **options):
    return ImportOptions(
        architecture=architecture,
        size_px=size_px,
        labels=labels,
        mean=(0.5,) * 3,
        std=(0.25,) * 3,
        **options,
    )


def save_and_import(content, tmp_path, **options):
    torch.save(content, tmp_path / "weights.pth")
    return import_checkpoint(tmp_path / "weights.pth", make_options(**options), tmp_path / "model")


def normalize_pixels(pixels):
    return (torchvision.transforms.functional.to_tensor(pixels)[None] - 0.5) / 0.25


def assert_scores_match(network, model):
    pixels = make_tile_pixels(0.5, size_px=model.preprocessing.size_px)
    probabilities = network.eval()(normalize_pixels(pixels)).detach().double().softmax(1)[0]
    (score,) = Scorer(model).score_decoded_images([DecodedImage(pixels)])
    assert score.y_pred == probabilities.argmax()
    assert score.confidence == pytest.approx(probabilities.max().item(), abs=2e-6)


@pytest.mark.parametrize("size_px", [16, 32, 150, 512])
def test_small_cnn_scores_match_reference_implementation(tmp_path, size_px):
    network = PaperCnn()
    assert_scores_match(network, save_and_import(network.state_dict(), tmp_path, size_px=size_px))


def test_mc_dropout_equals_thirty_full_passes(tmp_path):
    network, pixels = PaperCnn(), make_tile_pixels(0.5)
    model = save_and_import(network.state_dict(), tmp_path, confidence="mc-dropout")
    channel_masks, hidden_masks = (
        torch.tensor(model.weights[f"confidence.masks.{index}"]) for index in (0, 1)
    )
    assert len(channel_masks) == len(hidden_masks) == 30
    assert (hidden_masks == 0).float().mean().item() == pytest.approx(0.2, abs=0.03)
    y_pred = network(normalize_pixels(pixels)).argmax()
    probabilities = [
        network(normalize_pixels(pixels), channel_mask.view(-1, 1, 1), hidden_mask)
        .softmax(1)[0, y_pred]
        .item()
        for channel_mask, hidden_mask in zip(channel_masks, hidden_masks, strict=True)
    ]
    (score,) = Scorer(model).score_decoded_images([DecodedImage(pixels)])
    assert score.y_pred == y_pred
    assert score.confidence == pytest.approx(-np.var(probabilities), rel=1e-3)


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v3_small"])
def test_torchvision_state_dict_scores_match_torchvision(tmp_path, name):
    torch.manual_seed(0)
    network = torchvision.models.get_model(name, num_classes=2)
    network(torch.randn(4, 3, 32, 32))  # Updates the running statistics of batch norm.
    model = save_and_import(network.state_dict(), tmp_path, architecture=f"torchvision/{name}")
    assert_scores_match(network, model)


def test_nested_checkpoint_and_safetensors_give_same_fingerprint(tmp_path):
    state_dict = PaperCnn().state_dict()
    wrapped = {
        "epoch": 3,
        "state_dict": {f"module.{name}": tensor for name, tensor in state_dict.items()},
    }
    safetensors.torch.save_file(state_dict, tmp_path / "weights.safetensors")
    plain = import_checkpoint(tmp_path / "weights.safetensors", make_options(), tmp_path / "plain")
    assert save_and_import(wrapped, tmp_path).fingerprint == plain.fingerprint


@pytest.mark.parametrize(
    "prefix", ["_orig_mod.", "module._orig_mod.", "model.", "ema.module.net.", "conv1."]
)
def test_common_wrapper_prefix_is_removed(tmp_path, prefix):
    network = PaperCnn()
    state_dict = {prefix + name: tensor for name, tensor in network.state_dict().items()}
    assert_scores_match(network, save_and_import({"model": state_dict, "epoch": 3}, tmp_path))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"fc2.weight": torch.zeros(10, 64)}, r"fc2.weight has the shape \(10, 64\)"),
        ({"fc3.weight": torch.zeros(1)}, "fc3.weight is not expected"),
        ({"fc2.bias": torch.full((2,), torch.nan)}, "fc2.bias is not finite"),
        ({"note": "text"}, "not a state dict"),
    ],
)
def test_mismatched_checkpoint_error_names_tensor(tmp_path, overrides, message):
    with pytest.raises(ModelError, match=message):
        save_and_import(PaperCnn().state_dict() | overrides, tmp_path)
    assert not (tmp_path / "model").exists()


def test_pickled_code_is_not_run(tmp_path):
    class FileCreatingPickle:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ModelError, match="never run"):
        save_and_import({"conv1.weight": FileCreatingPickle()}, tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"hello", b"PK\x03\x04 truncated", b"\x80\x02J"])
def test_corrupt_checkpoint_raises_model_error(tmp_path, content):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(ModelError, match="checkpoint"):
        import_checkpoint(tmp_path / "weights.pth", make_options(), tmp_path / "model")
