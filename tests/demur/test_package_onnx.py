"""`demur package` on ONNX files: source forms, output shapes, refusals and expected scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx.external_data_helper import set_external_data
from PIL import Image
from scipy.special import expit, softmax
from torchvision import transforms

from demur_core.errors import ModelError
from demur_scoring.engines.factory import create_engine
from demur_scoring.engines.torch_engine import TorchEngine
from demur_scoring.model.artifact import Model
from demur_scoring.networks.small_cnn import SmallCnn
from tests.demur.cli_runner import run_demur
from tests.support.models import make_tile_pixels, make_tile_png, write_labelled_directory
from tests.support.onnx_models import (
    MEAN,
    NORMALISATION_OPTIONS,
    STD,
    evaluate_onnx,
    make_onnx_classifier,
    normalize_images,
)
from tests.support.server import Server

PIXELS = np.stack([make_tile_pixels(b, seed) for seed, b in enumerate((-0.9, -0.2, 0.3, 0.9))])
TWO_LABELS = ("--labels", "non-tumor,tumor")
FOUR_LABELS = ("--labels", "fat,stroma,adenoma,tumor", "--positive", "tumor")
FLOAT_OPTIONS = (*TWO_LABELS, *NORMALISATION_OPTIONS)
SOFTMAX, SIGMOID = "y = Softmax <axis = 1> (logits)", "y = Sigmoid(logits)"
TO_NCHW = "x = Transpose <perm = [0, 3, 1, 2]> "


def compute_tumor_softmax(logits):
    return softmax(logits, axis=1)[:, -1]


def compute_tumor_sigmoid(logits):
    return expit(logits.reshape(len(logits), -1)[:, -1])


def get_last_column(probabilities):
    return probabilities[:, -1]


def make_case(options=FLOAT_OPTIONS, to_input=normalize_images, to_probability=None, **graph):
    return graph, options, to_input, to_probability or compute_tumor_softmax


def make_output_case(labels, to_probability, **graph):
    return make_case((*labels, *NORMALISATION_OPTIONS), to_probability=to_probability, **graph)


CASES = {
    "nchw": make_case(),
    "opset-9": make_case(opset=9),
    "opset-23": make_case(opset=23),
    "dynamic-size": make_case((*FLOAT_OPTIONS, "--size", 32), image_type="float[N,3,H,W]"),
    "fixed-batch": make_case(image_type="float[4,3,32,32]"),
    "fixed-batch-in-graph": make_case(
        image_type="float[4,3,32,32]",
        prefix="s = Constant <value = int64[4] {4, 3, 32, 32}> () x = Reshape(image, s)",
    ),
    "nhwc": make_case(
        to_input=lambda pixels: normalize_images(pixels).transpose(0, 2, 3, 1),
        image_type="float[N,32,32,3]",
        prefix=TO_NCHW + "(image)",
    ),
    "uint8": make_case(
        TWO_LABELS,
        lambda pixels: pixels,
        image_type="uint8[N,32,32,3]",
        prefix="f = Cast <to = 1> (image) k = Constant <value = float {128}> () g = Div(f, k) "
        + (TO_NCHW + "(g)"),
    ),
    "bgr-255": make_case(
        (
            *(*TWO_LABELS, "--mean", "120,110,100", "--std", "50,60,70"),
            *("--pixel-range", 255, "--channel-order", "bgr"),
        ),
        lambda pixels: normalize_images(
            pixels, np.divide((120, 110, 100), 255), np.divide((50, 60, 70), 255)
        )[:, ::-1],
    ),
    "function": make_case(
        prefix="x = local.Double(image)",
        functions='<domain: "local", opset_import: ["": 17]> Double (p) => (q) { q = Add(p, p) }',
    ),
    "several-outputs": make_case(
        suffix="y = Identity(logits) p = Softmax <axis = 1> (logits) i = ArgMax <axis = 1> (p)",
        outputs="int64[N,1] i, float[N,9] features, float[N,2] p, float[N,2] y",
    ),
    "named-output": make_case(
        (*FLOAT_OPTIONS, "--output-name", "y"),
        suffix="y = Neg(logits)",
        outputs="float[N,2] logits, float[N,2] y",
    ),
    "one-logit": make_output_case(TWO_LABELS, compute_tumor_sigmoid, class_count=1),
    "one-logit-between-0-and-1": make_output_case(
        TWO_LABELS,
        compute_tumor_sigmoid,
        class_count=1,
        suffix="k = Constant <value = float {0.05}> () h = Constant <value = float {0.5}> () "
        "m = Mul(logits, k) y = Add(m, h)",
    ),
    "stated-logit": make_output_case(
        (*TWO_LABELS, "--output-type", "logits"),
        compute_tumor_sigmoid,
        class_count=1,
        suffix="t = Tanh(logits) y = Abs(t)",
    ),
    "pooled-sigmoid-map": make_output_case(
        TWO_LABELS,
        np.ravel,
        class_count=1,
        suffix="s = Constant <value = int64[4] {-1, 1, 1, 1}> () m = Reshape(logits, s) "
        "p = Sigmoid(m) y = GlobalMaxPool(p)",
        outputs="float[N,1,1,1] y",
    ),
    "one-logit-of-first-label": make_output_case(
        ("--labels", "tumor,other", "--positive", "tumor"),
        lambda logits: 1 - compute_tumor_sigmoid(logits),
        class_count=1,
    ),
    "one-probability": make_output_case(TWO_LABELS, get_last_column, class_count=1, suffix=SIGMOID),
    "selected-probability": make_output_case(
        TWO_LABELS,
        lambda probabilities: probabilities,
        suffix="p = Softmax(logits) i = Constant <value = int64 {1}> () y = Gather <axis=1> (p, i)",
        outputs="float[N] y",
    ),
    "stated-probability": make_output_case(
        (*TWO_LABELS, "--output-type", "probabilities"),
        get_last_column,
        class_count=1,
        suffix="y = HardSigmoid <alpha = 0.05> (logits)",
    ),
    "two-probabilities": make_output_case(TWO_LABELS, get_last_column, suffix=SOFTMAX),
    "pooled-logits": make_output_case(FOUR_LABELS, compute_tumor_softmax, class_count=4),
    "pooled-log-probabilities": make_output_case(
        (*FOUR_LABELS, "--positive", "fat", "--positive-name", "tumor"),
        lambda outputs: np.exp(outputs)[:, [0, 3]].sum(axis=1),
        class_count=4,
        suffix="y = LogSoftmax(logits)",
    ),
    "pooled-ensemble": make_output_case(
        FOUR_LABELS,
        get_last_column,
        class_count=4,
        suffix="p = Softmax(logits) t = Tanh(logits) q = Softmax(t) y = Mean(p, q)",
    ),
    "multi-label": make_output_case(FOUR_LABELS, get_last_column, class_count=4, suffix=SIGMOID),
    "multi-label-logits": make_output_case(
        (*FOUR_LABELS, "--output-type", "multi-label-logits"), compute_tumor_sigmoid, class_count=4
    ),
}


def run_package(directory, proto, *options, **save_options):
    (directory / "source").mkdir(exist_ok=True)
    if proto is not None:
        onnx.save(proto, directory / "source/net.onnx", **save_options)
    output_directory = directory / "new/model"
    return run_demur("package", directory / "source/net.onnx", *options, "--out", output_directory)


def load_packaged_model(directory, result):
    assert result.exit_code == 0, result.stderr
    return Model.load(directory / "new/model")


def assert_probabilities_match(model, expected, tolerance=1e-5):
    cpu_engine, torch_engine = create_engine(model, "cpu", 1), TorchEngine(model, "cpu")
    cpu_logits = np.concatenate([cpu_engine.infer([pixels]).logits for pixels in PIXELS])
    assert model.labels == ("non-tumor", "tumor")
    assert np.ptp(expected) > 100 * 1e-5
    for logits in (cpu_logits, torch_engine.infer(PIXELS).logits):
        assert compute_tumor_softmax(logits) == pytest.approx(expected, abs=tolerance)


def assert_refused(directory, result, cause, exit_code=2):
    assert (result.exit_code, cause in result.stderr) == (exit_code, True), result.stderr
    assert not [path for path in directory.iterdir() if path.name.startswith((".", "new"))]


@pytest.mark.parametrize("name", CASES)
def test_probabilities_match_reference_evaluator(tmp_path, name):
    graph, options, to_input, to_probability = CASES[name]
    proto = make_onnx_classifier(**graph)
    expected = to_probability(evaluate_onnx(proto, to_input(PIXELS)))
    model = load_packaged_model(tmp_path, run_package(tmp_path, proto, *options))
    assert_probabilities_match(model, expected)
    assert (b"Tile" in model.graph) == (name == "fixed-batch-in-graph")


def test_fp16_graph_runs_in_fp32(tmp_path):
    proto = make_onnx_classifier(
        prefix="x = Cast <to = 10> (image)", outputs="float16[N,2] y", dtype=np.float16
    )
    expected = compute_tumor_softmax(evaluate_onnx(proto, normalize_images(PIXELS)))
    model = load_packaged_model(tmp_path, run_package(tmp_path, proto, *FLOAT_OPTIONS))
    assert_probabilities_match(model, expected, tolerance=2e-3)  # The rounding of fp16.


def test_external_weights_give_same_fingerprint(tmp_path):
    result = run_package(tmp_path, make_onnx_classifier(), *FLOAT_OPTIONS)
    fingerprint = load_packaged_model(tmp_path, result).fingerprint
    shutil.rmtree(tmp_path / "new")
    external = {"save_as_external_data": True, "location": "net.data", "size_threshold": 0}
    result = run_package(tmp_path, make_onnx_classifier(), *FLOAT_OPTIONS, **external)
    (tmp_path / "source/net.data").unlink()
    assert load_packaged_model(tmp_path, result).fingerprint == fingerprint


@pytest.mark.parametrize(
    ("class_count", "options", "to_probability", "architecture"),
    [
        (1, TWO_LABELS, compute_tumor_sigmoid, "small-cnn"),
        (
            2,
            ("--labels", "tumor,other", "--positive", "tumor"),
            lambda logits: 1 - compute_tumor_softmax(logits),
            "small-cnn",
        ),
        (4, FOUR_LABELS, compute_tumor_softmax, "onnx"),
    ],
)
def test_checkpoint_outputs_match_torch(
    tmp_path, class_count, options, to_probability, architecture
):
    torch.manual_seed(0)
    network = SmallCnn(32)
    network.fc2 = torch.nn.Linear(64, class_count)
    torch.nn.init.normal_(network.fc2.weight)
    torch.save(network.state_dict(), tmp_path / "net.pth")
    options = (*options, *NORMALISATION_OPTIONS, "--architecture", "small-cnn", "--size", 32)
    result = run_demur("package", tmp_path / "net.pth", *options, "--out", tmp_path / "new/model")
    model = load_packaged_model(tmp_path, result)
    logits = network.forward_head(network.forward_features(torch.tensor(normalize_images(PIXELS))))
    assert_probabilities_match(model, to_probability(logits.detach().numpy()))
    assert model.config.architecture.name == architecture


def test_imported_models_are_certified_and_served(tmp_path):
    images = write_labelled_directory(tmp_path / "images", 90)
    names = ("nhwc", "uint8", "one-logit", "one-probability", "pooled-logits", "pooled-ensemble")
    with Server(tmp_path / "server") as server:
        for name in names:
            graph, options, to_input, to_probability = CASES[name]
            proto, directory = make_onnx_classifier(**graph), tmp_path / name
            directory.mkdir()
            model = load_packaged_model(directory, run_package(directory, proto, *options))
            result = run_demur(
                *("calibrate", "--model", model.directory, "--images", images, "--unit", "image"),
                *("--target", "risk<=0.3", "--out", directory / "certificate.json"),
                DEMUR_HOME=str(directory / "home"),
            )
            assert result.exit_code == 0, result.stderr
            archive = Path(shutil.make_archive(directory / "model", "zip", model.directory))
            certificate = json.loads((directory / "certificate.json").read_text())
            post = server.http.post
            post("/v1/admin/models", files={"model": archive.read_bytes()}).raise_for_status()
            post("/v1/admin/certificates", json=certificate).raise_for_status()
            post(f"/v1/admin/certificates/{certificate['id']}/activate").raise_for_status()
            decision = post("/v1/predict", content=make_tile_png(0.9, 3)).json()
            expected = to_probability(evaluate_onnx(proto, to_input(PIXELS)))[3]
            assert (decision["decision"], decision["model"]) == ("tumor", model.fingerprint)
            assert decision["confidence"] == pytest.approx(expected, abs=1e-5)


def refer_to_external_file(tensor, location):
    tensor.raw_data = bytes(4)
    set_external_data(tensor, str(location))
    tensor.ClearField("raw_data")


def make_graph_with_external_tensor(position, location):
    constant = "Constant <value = float[1] {0}> ()"
    branch = f"branch () => (float[1] t) {{ t = {constant} }}"
    prefixes = {
        "weight": "k = " + constant,
        "attribute": "k = " + constant,
        "subgraph": "condition = Constant <value = bool {1}> () "
        f"k = If (condition) <then_branch = {branch}, else_branch = {branch}>",
        "function": "k = local.Read()",
    }
    proto = make_onnx_classifier(
        prefix=prefixes[position] + " x = Add(image, k)",
        functions=f'<domain: "local", opset_import: ["": 17]> Read () => (t) {{ t = {constant} }}',
    )
    nodes = proto.graph.node
    tensor = {
        "weight": lambda: proto.graph.initializer[0],
        "attribute": lambda: nodes[0].attribute[0].t,
        "subgraph": lambda: nodes[1].attribute[0].g.node[0].attribute[0].t,
        "function": lambda: proto.functions[0].node[0].attribute[0].t,
    }[position]()
    tensor.ClearField("float_data")
    refer_to_external_file(tensor, location)
    return proto


@pytest.mark.parametrize("position", ["weight", "attribute", "subgraph", "function"])
def test_external_data_is_read_only_inside_source_directory(tmp_path, position):
    (outside := tmp_path / "outside.bin").write_bytes(bytes(1000))
    (source := tmp_path / "source").mkdir()
    (source / "symlink").symlink_to(outside)
    (source / "directory").symlink_to(tmp_path)
    (source / "hard-link").hardlink_to(outside)
    (source / "short").write_bytes(bytes(3))
    (source / "inside").write_bytes(bytes(1000))
    causes = dict.fromkeys(
        ["../outside.bin", outside, "symlink", "directory/outside.bin"], "outside"
    )
    causes |= {"hard-link": "hard link", "absent": "missing", "short": "truncated"}
    for location, cause in causes.items():
        content = make_graph_with_external_tensor(position, location).SerializeToString()
        (source / "net.onnx").write_bytes(content)
        assert_refused(tmp_path, run_package(tmp_path, None, *FLOAT_OPTIONS), cause)
    content = make_graph_with_external_tensor(position, "inside").SerializeToString()
    (source / "net.onnx").write_bytes(content)
    model = load_packaged_model(tmp_path, run_package(tmp_path, None, *FLOAT_OPTIONS))
    (model.directory / "graph.onnx").write_bytes(content)
    with pytest.raises(ModelError, match="refers to external data"):
        Model.load(model.directory)


RANDOM_FUNCTION = '<domain: "local", opset_import: ["": 17]> F (p) => (q) { q = Bernoulli(p) }'
TRAINING_DROPOUT = (
    "r = Constant <value = float {0.5}> () t = Constant <value = bool {1}> () "
    "x = Dropout(image, r, t)"
)


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        ({"prefix": "x = RandomNormalLike(image)"}, FLOAT_OPTIONS, "RandomNormalLike"),
        (
            {"prefix": "x = local.F(image)", "functions": RANDOM_FUNCTION},
            FLOAT_OPTIONS,
            "Bernoulli",
        ),
        ({"prefix": TRAINING_DROPOUT}, FLOAT_OPTIONS, "raining mode"),
        ({"prefix": "x = local.Unknown(image)"}, FLOAT_OPTIONS, "Unknown"),
        ({"prefix": "x = Identity(absent)"}, FLOAT_OPTIONS, "absent"),
        ({"opset": 6}, FLOAT_OPTIONS, "opset 6"),
        ({"image_type": "float[N,5,32,32]"}, FLOAT_OPTIONS, "shape"),
        ({"image_type": "int64[N,3,32,32]"}, FLOAT_OPTIONS, "uint8"),
        ({"image_type": "float[1] age, float[N,3,32,32]"}, FLOAT_OPTIONS, "only input"),
        ({"image_type": "float[N,3,H,W]"}, FLOAT_OPTIONS, "--size"),
        ({"image_type": "uint8[N,3,32,32]"}, FLOAT_OPTIONS, "omit --mean"),
        ({}, (*FLOAT_OPTIONS, "--size", 64), "32x32"),
        ({}, TWO_LABELS, "--mean, --std"),
        ({}, NORMALISATION_OPTIONS, "--labels"),
        ({}, (*FLOAT_OPTIONS, "--positive", "cancer"), "not one of the labels"),
        ({}, (*FLOAT_OPTIONS, "--output-name", "z"), "['y']"),
        ({}, (*FLOAT_OPTIONS, "--output-type", "probabilities"), "range from"),
        ({}, (*FLOAT_OPTIONS, "--confidence", "mc-dropout"), "mc-dropout"),
        ({"class_count": 4}, FLOAT_OPTIONS, "'y' has 4"),
        ({"class_count": 3}, ("--labels", "a,b,c", *NORMALISATION_OPTIONS), "--positive"),
        ({"suffix": SIGMOID}, FLOAT_OPTIONS, "multi-label"),
        (CASES["named-output"][0], FLOAT_OPTIONS, "--output-name"),
        *(
            ({"class_count": 1, "suffix": suffix}, FLOAT_OPTIONS, "may not hold logits")
            for suffix in (
                "y = HardSigmoid(logits)",
                "p = Sigmoid(logits) y = Log(p)",
                "p = Sigmoid(logits) k = Constant <value = float {100}> () y = Mul(p, k)",
            )
        ),
        ({}, (*TWO_LABELS, "--mean", "120,110,100", "--std", "50,60,70"), "--pixel-range 255"),
        ({}, ("--labels", "cancer,normal", *NORMALISATION_OPTIONS), "missed 'normal' images"),
        ({}, ("--labels", "Tumor,NonTumor", *NORMALISATION_OPTIONS), "missed 'NonTumor' images"),
        (
            {},
            ("--labels", ",".join(f"class {index}" for index in range(99)), "--positive", "42"),
            "99 labels; the closest are ['class 42']",
        ),
    ],
)
def test_unsupported_source_is_refused(tmp_path, graph, options, cause):
    assert_refused(tmp_path, run_package(tmp_path, make_onnx_classifier(**graph), *options), cause)


def test_corrupt_source_is_refused(tmp_path):
    content = make_onnx_classifier().SerializeToString()
    short_weight = make_onnx_classifier()
    short_weight.graph.initializer[0].raw_data = bytes(8)
    (tmp_path / "source").mkdir()
    for corrupt in (b"", b"hello", content[:500], short_weight.SerializeToString()):
        (tmp_path / "source/net.onnx").write_bytes(corrupt)
        assert_refused(tmp_path, run_package(tmp_path, None, *FLOAT_OPTIONS), "corrupt")


def run_with_expected_scores(directory, transform, to_input, to_probability, *options):
    proto, rows = make_onnx_classifier(), ["path,probability"]
    for index, blueness in enumerate((-0.6, -0.2, 0, 0.1, 0.3, 0.5)):
        (path := directory / f"{index}.png").write_bytes(make_tile_png(blueness, index, 48))
        with Image.open(path) as image:
            logits = evaluate_onnx(proto, to_input(np.asarray(transform(image))[np.newaxis]))
        rows.append(f"{path.name},{to_probability(logits)[0]}")
    (directory / "expected.csv").write_text("\n".join(rows))
    options = (*FLOAT_OPTIONS, "--expected-scores", directory / "expected.csv", *options)
    return run_package(directory, proto, *options)


PIPELINE = {
    "transform": transforms.Resize(32),
    "to_input": normalize_images,
    "to_probability": compute_tumor_softmax,
}
BICUBIC_CROP = transforms.Compose(
    [transforms.Resize(36, Image.Resampling.BICUBIC), transforms.CenterCrop(32)]
)


def test_matching_expected_scores_are_reported(tmp_path):
    result = run_with_expected_scores(tmp_path, *PIPELINE.values(), "--json")
    summary = json.loads(result.stdout)
    assert summary["model"] == load_packaged_model(tmp_path, result).fingerprint
    assert summary["expected_scores"]["image_count"] == 6
    assert summary["expected_scores"]["max_difference"] < 1e-5


@pytest.mark.parametrize(
    ("changes", "causes"),
    [
        (
            {"to_input": lambda p: normalize_images(p, 0.5, 0.5)},
            ["normalisation (give --mean 0.5,"],
        ),
        ({"to_input": lambda p: normalize_images(p, MEAN, STD)[:, ::-1]}, ["channel order"]),
        ({"to_input": lambda p: normalize_images(p[..., ::-1])}, ["reverse --mean"]),
        ({"transform": transforms.Resize(32, Image.Resampling.NEAREST)}, ["interpolation nearest"]),
        ({"transform": BICUBIC_CROP}, ["--resize 36", "--interpolation bicubic"]),
        ({"to_probability": lambda logits: softmax(logits, 1)[:, 0]}, ["label order"]),
        ({"to_probability": lambda x: compute_tumor_softmax(softmax(x, 1))}, ["softmax applied"]),
        ({"to_probability": lambda logits: compute_tumor_softmax(logits).round(2)}, ["rounding"]),
        (
            {
                "to_input": lambda pixels: normalize_images(pixels, 0, 1),
                "to_probability": lambda logits: softmax(logits, 1)[:, 0],
            },
            ["--mean 0,0,0 --std 1,1,1", "label order"],
        ),
    ],
)
def test_mismatch_names_cause_and_leaves_no_model(tmp_path, changes, causes):
    result = run_with_expected_scores(tmp_path, *(PIPELINE | changes).values())
    for cause in causes:
        assert_refused(tmp_path, result, cause, exit_code=1)
    assert result.stderr.partition("Likely cause")[2].count("(") == len(causes)


def test_suggested_label_order_removes_mismatch(tmp_path):
    pipeline = PIPELINE | {"to_probability": lambda logits: softmax(logits, 1)[:, 0]}
    result = run_with_expected_scores(tmp_path, *pipeline.values())
    assert_refused(tmp_path, result, "reverse --labels and name the positive one by --positive", 1)
    options = ("--labels", "tumor,non-tumor", "--positive", "tumor")
    result = run_with_expected_scores(tmp_path, *pipeline.values(), *options)
    assert load_packaged_model(tmp_path, result).labels == ("non-tumor", "tumor")


def test_probability_read_as_logit_is_diagnosed(tmp_path):
    graph, options, _, _ = CASES["stated-probability"]
    proto = make_onnx_classifier(**graph)
    Image.fromarray(PIXELS[0]).save(tmp_path / "0.png")
    [[probability]] = evaluate_onnx(proto, normalize_images(PIXELS[:1]))
    (table := tmp_path / "expected.csv").write_text(f"path,probability\n0.png,{probability}")
    options = (*options, "--output-type", "logits", "--expected-scores", table)
    result = run_package(tmp_path, proto, *options)
    assert_refused(tmp_path, result, "give --output-type probabilities", exit_code=1)


def test_rejected_images_are_counted_and_cannot_prove_import(tmp_path, caplog):
    result = run_with_expected_scores(tmp_path, *PIPELINE.values(), "--native-size", 500)
    assert_refused(tmp_path, result, "6 wrong_size (see --native-size)")
    (tmp_path / "0.png").write_bytes(make_tile_png(0.5, size_px=200))
    options = (*FLOAT_OPTIONS, "--expected-scores", tmp_path / "expected.csv", "--json")
    comparison = json.loads(run_package(tmp_path, None, *options).stdout)["expected_scores"]
    assert (comparison["image_count"], comparison["rejected_count"]) == (5, 1)
    assert "1 of the 6 images of the expected scores cannot be compared" in caplog.text


def test_unexplained_mismatch_names_no_cause(tmp_path):
    pipeline = PIPELINE | {"to_probability": lambda logits: compute_tumor_softmax(logits / 3)}
    result = run_with_expected_scores(tmp_path, *pipeline.values())
    assert_refused(tmp_path, result, "None of the usual alternatives", exit_code=1)
