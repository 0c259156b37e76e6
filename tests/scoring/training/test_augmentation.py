import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from demur.cli.main import main
from demur_scoring.training.augmentation import Augmenter, crop_at_magnification, jitter_stains
from demur_scoring.training.config import AUGMENTATION_NAMES, TrainingConfig
from tests.support.models import LABELS, write_labelled_directory

ROOT = Path(__file__).parents[3]
H_AND_E_MEAN = (0.62, 0.42, 0.55)


@pytest.fixture
def batch():
    """16 copies of one H&E tile."""
    torch.manual_seed(0)
    with Image.open(ROOT / "samples/tumor/tumor-1878ff0c.jpg") as image:
        return torch.from_numpy(np.array(image)[:48, :48]).repeat(16, 1, 1, 1)


@pytest.mark.parametrize("name", AUGMENTATION_NAMES)
def test_augmentation_changes_some_images_and_keeps_others(batch, name):
    original = batch.clone()
    augmented = Augmenter([name]).augment_batch(batch, 48)
    assert (augmented.shape, augmented.dtype) == (batch.shape, torch.uint8)
    assert 0 < sum(map(torch.equal, augmented, batch, strict=True)) < len(batch)
    assert torch.equal(batch, original)


def test_no_augmentation_consumes_no_random_numbers(batch):
    state = torch.get_rng_state()
    assert torch.equal(Augmenter([]).augment_batch(batch, 48), batch)
    assert torch.equal(torch.get_rng_state(), state)


def test_greyscale_images_stay_greyscale(batch):
    grey = batch[..., :1].repeat(1, 1, 1, 3)
    augmented = Augmenter(AUGMENTATION_NAMES).augment_batch(grey, 48)
    assert torch.equal(augmented.amin(dim=3), augmented.amax(dim=3))
    assert torch.equal(Augmenter(["stain"]).augment_batch(grey, 48), grey)


@pytest.mark.parametrize("side_px", [8, 9, 48])
def test_batch_has_the_requested_side(batch, side_px):
    augmented = Augmenter(AUGMENTATION_NAMES).augment_batch(batch, side_px)
    assert augmented.shape == (16, side_px, side_px, 3)


@pytest.mark.parametrize("magnification", [0.5, 1, 2])
def test_magnification_divides_the_slope_of_a_ramp(magnification):
    torch.manual_seed(0)
    ramp = (4 * torch.arange(64)).to(torch.uint8).expand(3, 64, 64)
    row = crop_at_magnification(ramp, magnification, 64)[0, 0].float()
    assert row.diff().abs().median() == 4 / magnification


def test_stain_jitter_keeps_white_and_spans_faded_to_dark():
    torch.manual_seed(0)
    white_and_nucleus = torch.tensor([[255, 255, 255], [120, 70, 160]], dtype=torch.uint8)
    image = white_and_nucleus.T.reshape(3, 1, 2)
    results = torch.stack([jitter_stains(image) for _ in range(200)])
    assert (results[..., 0] == 255).all()
    density_ratios = (results[:, 1, 0, 1] / 255).log() / np.log(70 / 255)
    assert density_ratios.quantile(0.1) < 0.6
    assert density_ratios.quantile(0.9) > 1.2


@pytest.mark.parametrize(
    ("options", "mean_rgb", "expected"),
    [
        ({"pretrained": True}, H_AND_E_MEAN, AUGMENTATION_NAMES),
        ({"pretrained": True}, (0.5, 0.5, 0.5), ()),
        ({"pretrained": True}, (0.76, 0.55, 0.57), ()),
        ({"augment": True}, H_AND_E_MEAN, ()),
        ({"pretrained": True, "augmentations": ()}, H_AND_E_MEAN, ()),
        ({"augmentations": ("color", "scale", "color")}, (0.5, 0.5, 0.5), ("scale", "color")),
    ],
    ids=["h-and-e", "radiograph", "skin", "paper-recipe", "none", "explicit"],
)
def test_default_augmentations_depend_on_the_images(options, mean_rgb, expected):
    assert TrainingConfig(**options).resolve_augmentations(mean_rgb).augmentations == expected


def test_released_recipe_round_trips_so_its_checkpoints_resume():
    path = ROOT / "tests/released/0.1.0/models/softmax/training.json"
    recipe = json.loads(path.read_text())["recipe"]
    config = TrainingConfig(**recipe).resolve_augmentations(H_AND_E_MEAN)
    assert json.dumps(config.model_dump()) == json.dumps(recipe)


def test_train_command_records_or_rejects_augmentations(tmp_path):
    images = write_labelled_directory(tmp_path / "tiles", 20)
    arguments = ["train", f"--images={images}", f"--labels={','.join(LABELS)}", "--epochs=1"]
    arguments += ["--schedule=cosine", f"--out={tmp_path / 'model'}"]
    result = CliRunner().invoke(main, [*arguments, "--augmentations=stain,rotate"])
    assert result.exit_code == 2
    assert "'scale', 'stain', 'color' or 'quality'" in result.stderr
    result = CliRunner().invoke(main, [*arguments, "--augmentations=stain, scale"])
    assert result.exit_code == 0, result.stderr
    recipe = json.loads((tmp_path / "model/training.json").read_text())["recipe"]
    assert recipe["augmentations"] == ["scale", "stain"]
