import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from demur_core.errors import ModelError
from demur_scoring.engines.factory import create_verified_engine
from demur_scoring.model import weights
from demur_scoring.model.artifact import WEIGHTS_FILE, Model
from tests.support.models import make_model, make_tile_pixels

RELEASED_MODELS = Path(__file__).parents[2] / "released" / "0.1.0" / "models"


def load_mapped(directory, monkeypatch):
    monkeypatch.setattr(weights, "LARGE_WEIGHTS_BYTES", 0)
    model = Model.load(directory)
    assert model.is_large
    return model


@pytest.mark.parametrize("name", ["softmax", "int8"])
def test_mapped_model_has_the_same_fingerprint_and_scores(name, monkeypatch):
    in_memory = Model.load(RELEASED_MODELS / name)
    mapped = load_mapped(RELEASED_MODELS / name, monkeypatch)
    assert mapped.fingerprint == in_memory.fingerprint
    size_px = mapped.preprocessing.size_px
    batches = [[make_tile_pixels(seed / 20 - 1, seed, size_px)] for seed in range(40)]
    expected = map(create_verified_engine(in_memory, "cpu", 1).infer, batches)
    with ThreadPoolExecutor(6) as pool:
        actual = pool.map(create_verified_engine(mapped, "cpu", 1).infer, batches)
    for left, right in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(left.to_array(True), right.to_array(True))


def test_views_equal_the_tensors_of_the_library(tmp_path, monkeypatch):
    dtypes = ("bool", "uint8", "int8", "float16", "int32", "float32", "int64", "float64")
    tensors = {
        f"{dtype}{shape}": np.random.default_rng(0).integers(0, 100, shape).astype(dtype)
        for dtype in dtypes
        for shape in [(), (0, 2), (3, 5)]
    }
    safetensors.numpy.save_file(tensors, path := tmp_path / WEIGHTS_FILE, {"format": "np"})
    expected = weights.hash_weights(*weights.read_weights(path))
    monkeypatch.setattr(weights, "LARGE_WEIGHTS_BYTES", 0)
    assert weights.hash_weights(*weights.read_weights(path)) == expected
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(ModelError, match="is corrupt"):
        weights.read_weights(path)


def test_weights_over_the_limit_are_refused(tmp_path):
    (path := tmp_path / WEIGHTS_FILE).touch()
    os.truncate(path, weights.MAX_WEIGHTS_BYTES + 1)
    with pytest.raises(ModelError, match="the limit is 5 GiB"):
        weights.read_weights(path)


def test_weights_file_has_the_permissions_of_the_other_files(tmp_path):
    assert len({path.stat().st_mode for path in make_model(tmp_path).directory.iterdir()}) == 1


def test_graph_over_the_limit_is_refused(tmp_path):
    directory = shutil.copytree(RELEASED_MODELS / "softmax", tmp_path / "model")
    os.truncate(directory / "graph.onnx", 401 * 2**20)
    with pytest.raises(ModelError, match="exceeds 400 MiB"):
        Model.load(directory)


def test_engine_refuses_weights_that_were_overwritten(tmp_path, monkeypatch):
    model = load_mapped(shutil.copytree(RELEASED_MODELS / "softmax", tmp_path / "m"), monkeypatch)
    engine = create_verified_engine(model, "cpu", 1)
    with (model.directory / WEIGHTS_FILE).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"1234")
    with pytest.raises(ModelError, match="was changed while it was in use"):
        engine.infer([make_tile_pixels(0, 0, model.preprocessing.size_px)])
