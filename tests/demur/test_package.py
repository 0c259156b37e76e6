import pytest
import torch

from demur_scoring.model.artifact import Model
from demur_scoring.networks.small_cnn import SmallCnn
from tests.demur.cli_runner import run_demur
from tests.support.models import write_labelled_directory


def run_package(tmp_path, *extra_options):
    torch.save(SmallCnn(32).state_dict(), tmp_path / "cnn.pth")
    options = "--architecture small-cnn --size 32 --labels non-tumor,tumor --mean 0,0,0 --std 1,1,1"
    arguments = [
        tmp_path / "cnn.pth",
        *options.split(),
        "--out",
        tmp_path / "model",
        *extra_options,
    ]
    return run_demur("package", *arguments)


def test_options_are_stored_in_model(tmp_path):
    result = run_package(tmp_path, "--confidence", "mc-dropout", "--spacing", 0.5)
    model = Model.load(tmp_path / "model")
    assert model.fingerprint in result.stdout
    assert (model.kind, model.preprocessing.spacing_um_px) == ("mc-dropout", 0.5)
    assert model.training_hashes is None


def test_training_images_set_input_checks_native_size_and_hashes(tmp_path):
    tiles = write_labelled_directory(tmp_path / "tiles", 100, size_px=48)
    assert run_package(tmp_path, "--training-images", tiles).exit_code == 0
    model = Model.load(tmp_path / "model")
    assert (len(model.training_hashes), model.preprocessing.native_px) == (100, 48)
    assert model.config.input_checks.colour_range is not None


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        ("--labels", "tumor", "NEGATIVE,POSITIVE"),
        ("--labels", "abstain,tumor", "abstain"),
        ("--std", "1,0,1", "std"),
        ("--mean", "nan,0,0", "mean"),
        ("--size", "2", "size"),
        ("--architecture", "vgg", "small-cnn"),
        ("--architecture", "resnet18", "does not fit"),
    ],
)
def test_error_names_invalid_option(tmp_path, option, value, cause):
    result = run_package(tmp_path, option, value)
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not (tmp_path / "model").exists()
