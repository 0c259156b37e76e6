import json

import numpy as np
import pytest
import torch

from demur_core.errors import BadInput, ModelError
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.images.scan import scan_image_files
from demur_scoring.model.config import Architecture
from demur_scoring.scorer import Scorer
from demur_scoring.training.augmentation import Augmenter
from demur_scoring.training.config import AUGMENTATION_NAMES, TrainingConfig
from demur_scoring.training.train import train_model
from demur_scoring.training.trainer import Trainer
from tests.support.models import LABELS, make_tile_png, write_labelled_directory


@pytest.fixture(scope="module", autouse=True)
def single_torch_thread():
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return scan_image_files(
        sorted(write_labelled_directory(tmp_path_factory.mktemp("tiles"), 60).glob("*/*"))
    )


def train_on_files(files, output_directory, **options):
    y_true = np.array([LABELS.index(file.path.parent.name) for file in files])
    config = TrainingConfig(**{"epochs": 2, "learning_rate": 1e-3, "batch_size": 8} | options)
    return train_model(files, y_true, np.arange(len(files)), LABELS, config, output_directory)


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": "softmax"},
        {"confidence": "mc-dropout", "size_px": 24},
        {"confidence": "margin", "augment": True},
        {"confidence": "score", "schedule": "cosine"},
        {"architecture": Architecture(name="resnet18", cut_after="layer1"), "epochs": 4},
        {"architecture": Architecture(name="timm/test_resnet"), "epochs": 4},
    ],
)
def test_trained_model_classifies_new_tiles(files, tmp_path, options):
    model = train_on_files(files, tmp_path, **options)
    scores = Scorer(model).score_images([make_tile_png(0.8, 1000), make_tile_png(-0.8, 1001)])
    assert [(score.y_pred, score.reason) for score in scores] == [(1, None), (0, None)]
    assert model.training_hashes == {file.image_hash for file in files}
    model.reference.verify_engine(
        TorchEngine(model, "cpu").infer, model.preprocessing.input_format, "torch"
    )


def test_learning_rate_follows_reduce_on_plateau(files, tmp_path):
    train_on_files(files, tmp_path, epochs=4)
    epochs = json.loads((tmp_path / "training.json").read_text())["epochs"]
    optimizer = torch.optim.Adam([torch.zeros(1)], lr=1e-3)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
    for epoch in epochs:
        assert epoch["learning_rate"] == pytest.approx(optimizer.param_groups[0]["lr"])
        scheduler.step(epoch["validation_accuracy"])
    assert epochs[-1]["learning_rate"] < 1e-3


def test_resumed_run_gives_identical_model(files, tmp_path, monkeypatch, capsys):
    options = {"augment": True, "augmentations": AUGMENTATION_NAMES}
    run_epoch = Trainer.run_epoch

    def interrupt_second_epoch(trainer):
        if trainer.history:
            raise KeyboardInterrupt
        return run_epoch(trainer)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupt_second_epoch)
        with pytest.raises(KeyboardInterrupt):
            train_on_files(files, tmp_path / "resumed", **options)
    with pytest.raises(BadInput, match="other images or options"):
        train_on_files(files[1:], tmp_path / "resumed", **options)
    resumed = train_on_files(files, tmp_path / "resumed", **options)
    assert "Resuming after epoch 1" in capsys.readouterr().err
    assert (
        resumed.fingerprint
        == train_on_files(files, tmp_path / "uninterrupted", **options).fingerprint
    )
    assert (
        resumed.fingerprint
        != train_on_files(files, tmp_path / "reseeded", **options, seed=1).fingerprint
    )


def test_crops_are_followed_by_whole_images(files, tmp_path, monkeypatch):
    sides_px, augment_batch = [], Augmenter.augment_batch

    def record_side(augmenter, pixels, side_px):
        augmented = augment_batch(augmenter, pixels, side_px)
        sides_px.append(augmented.shape[1])
        return augmented

    monkeypatch.setattr(Augmenter, "augment_batch", record_side)
    architecture = Architecture(name="resnet18", cut_after="layer1")
    model = train_on_files(files, tmp_path, architecture=architecture, crop_px=16)
    assert sides_px == [16] * (len(sides_px) - 1) + [model.preprocessing.size_px]
    assert json.loads((tmp_path / "training.json").read_text())["recipe"]["crop_px"] == 16


@pytest.mark.parametrize(("crop_px", "message"), [(16, "not crops of 16 px"), (999, "exceeds")])
def test_unusable_crop_raises_bad_input(files, tmp_path, crop_px, message):
    with pytest.raises(BadInput, match=message):
        train_on_files(files, tmp_path, crop_px=crop_px)


def test_single_label_raises_bad_input(files, tmp_path):
    with pytest.raises(BadInput, match="both labels"):
        train_on_files(files[:20], tmp_path)


@pytest.mark.parametrize(
    ("name", "layer", "message"),
    [
        ("resnet18", "layer9", "layer1, layer2"),
        ("torchvision/nothing", None, "no classification model"),
        ("timm/nothing", None, "no model"),
        ("small-cnn", "conv1", "cannot be cut"),
    ],
)
def test_invalid_architecture_error_names_cause(files, tmp_path, name, layer, message):
    with pytest.raises(ModelError, match=message):
        train_on_files(files, tmp_path, architecture=Architecture(name=name, cut_after=layer))
