import json
import shutil

import pytest
import safetensors.numpy

from demur_core.errors import BadInput, ModelError
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer
from tests.support.models import make_model, make_model_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), training_hashes={"b", "a"})


@pytest.fixture
def model_directory(model, tmp_path):
    return shutil.copytree(model.directory, tmp_path / "copy")


def set_config_value(model_directory, keys, value):
    stored = node = json.loads((model_directory / "model.json").read_text())
    for key in keys[:-1]:
        node = node[key]
    node[keys[-1]] = value
    (model_directory / "model.json").write_text(json.dumps(stored))


def test_fingerprint_is_independent_of_path_key_order_and_run(model, model_directory, tmp_path):
    path = model_directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True))
    assert Model.load(model_directory).fingerprint == model.fingerprint
    assert make_model(tmp_path / "again").fingerprint == model.fingerprint


@pytest.mark.parametrize(
    ("keys", "value"),
    [
        (["labels"], ["tumor", "non-tumor"]),
        (["preprocessing", "mean"], [0.5, 0.5, 0.51]),
        (["preprocessing", "icc"], "srgb"),
        (["input_checks", "min_contrast"], 0.123),
        (["confidence"], "margin"),
        (["precision"], "int8"),
    ],
)
def test_config_change_changes_fingerprint(model, model_directory, keys, value):
    set_config_value(model_directory, keys, value)
    assert Model.load(model_directory).fingerprint != model.fingerprint


def test_weight_change_changes_fingerprint_and_fails_reference_check(model, model_directory):
    weights = model.weights | {"network.fc2.bias": model.weights["network.fc2.bias"] + 0.01}
    safetensors.numpy.save_file(weights, model_directory / "weights.safetensors")
    edited = Model.load(model_directory)
    assert edited.fingerprint != model.fingerprint
    with pytest.raises(ModelError, match="reference logits"):
        Scorer(edited)


def test_engine_uses_normalization_from_config(model_directory):
    set_config_value(model_directory, ["preprocessing", "mean"], [0.6, 0.5, 0.4])
    with pytest.raises(ModelError, match="reference logits"):
        Scorer(Model.load(model_directory))


def test_graph_change_changes_fingerprint(model, model_directory, tmp_path):
    (model_directory / "graph.onnx").write_bytes(make_model(tmp_path / "other", size_px=40).graph)
    assert Model.load(model_directory).fingerprint != model.fingerprint
    with pytest.raises(ModelError, match="do not belong together"):
        Scorer(Model.load(model_directory), "cpu")


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], 2, "format"),
        (["labels"], ["Abstain", "tumor"], "abstain"),
        (["labels"], ["tumor", "Tumor"], "different"),
        (["architecture", "name"], "timm/hf-hub:someone/model", "timm/NAME"),
        (["reference", "tolerance"], 100, "tolerance"),
        (["reference", "cases"], [], "cases"),
    ],
)
def test_invalid_config_error_names_cause(model_directory, keys, value, message):
    set_config_value(model_directory, keys, value)
    with pytest.raises(ModelError, match=message):
        Model.load(model_directory)


@pytest.mark.parametrize("name", ["model.json", "weights.safetensors", "graph.onnx"])
def test_truncated_or_missing_file_error_names_file(model_directory, name):
    (model_directory / name).write_bytes((model_directory / name).read_bytes()[:200])
    with pytest.raises(ModelError, match=name):
        Scorer(Model.load(model_directory), "cpu")
    (model_directory / name).unlink()
    with pytest.raises(ModelError, match=name):
        Model.load(model_directory)


def test_training_hashes_are_none_without_their_file(model, model_directory):
    assert model.training_hashes == {"a", "b"}
    (model_directory / "training_hashes.txt").unlink()
    assert Model.load(model_directory).training_hashes is None


def test_existing_model_is_not_overwritten(model, model_directory):
    with pytest.raises(BadInput, match="already holds a model"):
        make_model(model_directory, seed=1)
    assert Model.load(model_directory).fingerprint == model.fingerprint


def test_label_with_control_character_is_invalid():
    with pytest.raises(ValueError, match="control"):
        make_model_config(labels=("a\r\nb", "c"))
