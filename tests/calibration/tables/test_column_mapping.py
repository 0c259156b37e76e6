"""Score tables with their own column names, and arrays with class names."""

import json
import re
import shlex

import numpy as np
import polars as pl
import pytest

import demur
from demur_core.errors import BadInput, UnitRequiredError
from tests.demur.cli_runner import run_demur

TARGET = "risk<=0.1"
NAMES = np.array(["normal", "tumor"])


def make_scores(seed=0):
    rng = np.random.default_rng(seed)
    probability = rng.beta(0.2, 0.2, 600)
    return (rng.random(600) < probability).astype(int), probability


Y_TRUE, PROBABILITY = make_scores()
Y_PRED, CONFIDENCE = (PROBABILITY > 0.5).astype(int), np.maximum(PROBABILITY, 1 - PROBABILITY)
MAPPING = {"label_column": "label", "probability_column": "prob"}
OPTIONS = ["--label-column=label", "--probability-column=prob"]


@pytest.fixture(scope="module")
def expected():
    return demur.calibrate({"y_true": Y_TRUE, "probability": PROBABILITY}, TARGET)


@pytest.mark.parametrize(
    "columns",
    [
        {"label": Y_TRUE, "prob": PROBABILITY},
        {"y_true": Y_TRUE, "y_score": PROBABILITY},
        {"truth": NAMES[Y_TRUE], ".pred_tumor": PROBABILITY},
        {"Ground Truth": Y_TRUE, "pred": Y_PRED, "conf": CONFIDENCE},
    ],
)
@pytest.mark.parametrize("suffix", ["tsv", "parquet"])
def test_suggested_options_give_the_standard_result(tmp_path, expected, columns, suffix):
    frame, path = pl.DataFrame(columns), tmp_path / f"scores.{suffix}"
    frame.write_parquet(path) if suffix == "parquet" else frame.write_csv(path, separator="\t")
    arguments = ["calibrate", "--scores", path, "--target", TARGET, "--labels=normal,tumor"]
    arguments += ["--out", tmp_path / "certificate.json", "--json"]
    refusal = run_demur(*arguments)
    assert refusal.exit_code == 2
    suggestion = re.search(r"as with (.*?)\.( The|\n)", refusal.stderr)[1].replace(" and ", " ")
    certificate = json.loads(run_demur(*arguments, *shlex.split(suggestion)).stdout)
    assert certificate["data"]["hash"] == expected.data.hash
    assert certificate["policies"] == json.loads(expected.to_json())["policies"]


def test_every_command_takes_the_options(tmp_path, monkeypatch, expected):
    monkeypatch.chdir(tmp_path)
    expected.save(tmp_path / "certificate.json")
    for name, seed in [("calibration.csv", 0), ("test.csv", 1)]:
        pl.DataFrame(dict(zip(["label", "prob"], make_scores(seed), strict=True))).write_csv(name)
    verified = run_demur("verify", "certificate.json", "--scores=calibration.csv", *OPTIONS)
    assert "follow from these data" in verified.stdout
    evaluated = run_demur("evaluate", "certificate.json", "--scores=test.csv", *OPTIONS)
    assert evaluated.stdout.strip() == str(demur.evaluate(expected, "test.csv", **MAPPING)).strip()
    misspelt = ["--scores=test.csv", "--label-column=label", "--probability-column=porb"]
    sample_options = ["--unit=image", "--units=500", "--population=a", "--out=site"]
    for command in (
        ["plan", "--target", TARGET],
        ["report", "certificate.json", "--out=report.html"],
        ["site", "sample", "--target", TARGET, *sample_options],
    ):
        assert "spelling of the mapped column 'porb'" in run_demur(*command, *misspelt).stderr


def test_only_unmapped_columns_need_a_unit(expected):
    columns = {"label": Y_TRUE, "prob": PROBABILITY}
    assert demur.calibrate(columns, TARGET, **MAPPING).policies == expected.policies
    with pytest.raises(UnitRequiredError, match="among 'case'"):
        demur.calibrate(columns | {"case": np.arange(600)}, TARGET, **MAPPING)


def test_mapped_column_replaces_standard_ones(expected):
    columns = {"y_true": 1 - Y_TRUE, "confidence": Y_TRUE, "label": Y_TRUE, "prob": PROBABILITY}
    certificate = demur.calibrate(columns, TARGET, unit="image", **MAPPING)
    assert certificate.policies == expected.policies


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probability_column": ".pred_non-tumor"}, "named for the negative class 'non-tumor'"),
        ({"probability_column": "truth"}, "map the same column"),
        ({"probability_column": ".pred_tumor", "confidence_column": "x"}, "not both"),
        ({"probability_column": ".pred_tumor"}, r"Line 3: \.pred_tumor is '1\.5'"),
        ({}, "`probability_column=COLUMN`"),
    ],
)
def test_invalid_mapping_is_rejected(tmp_path, options, message):
    path = tmp_path / "scores.csv"
    path.write_text("truth,.pred_tumor,.pred_non-tumor\ntumor,0.9,0.1\ntumor,1.5,0\n")
    with pytest.raises(BadInput, match=message):
        demur.read_score_table(path, ("non-tumor", "tumor"), label_column="truth", **options)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        (NAMES, {"labels": ("normal", "tumor")}),
        (NAMES.astype(object), {"positive": "Tumor"}),
        (np.array(["tumor", "normal"]), {"positive": "normal"}),
        (np.array(["no", "yes"]), {}),
        (np.array([1, 2]), {"positive": 2}),
        (np.array([1, 0]), {"labels": (1, 0)}),
    ],
)
def test_certify_takes_class_names(classes, options):
    targets = ["fnr<=0.05", "fpr<=0.2"]
    expected = demur.certify(Y_TRUE, Y_PRED, CONFIDENCE, targets)
    policy = demur.certify(classes[Y_TRUE], classes[Y_PRED], CONFIDENCE, targets, **options)
    assert policy == expected
    assert policy.thresholds.negative != policy.thresholds.positive
    is_accepted = policy.accepts(classes[Y_PRED].tolist(), CONFIDENCE)
    assert is_accepted.tolist() == expected.accepts(Y_PRED, CONFIDENCE).tolist()


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        (NAMES, {}, r"labels=\(NEGATIVE, POSITIVE\)"),
        (NAMES, {"positive": "tumour"}, "positive='tumour' needs"),
        (NAMES, {"labels": ("benign", "tumor")}, "but holds 'normal'"),
        (NAMES, {"labels": {"normal", "tumor"}}, "must be a pair"),
        (np.array(["NA", "tumor"]), {"positive": "tumor"}, "missing value"),
    ],
)
def test_certify_never_guesses_a_class(classes, options, message):
    with pytest.raises(BadInput, match=message):
        demur.certify(classes[Y_TRUE], classes[Y_PRED], CONFIDENCE, TARGET, **options)


def test_loaded_policy_accepts_the_certificate_labels(tmp_path):
    columns = {"y_true": NAMES[Y_TRUE], "probability": PROBABILITY}
    demur.calibrate(columns, "fnr<=0.05", labels=("normal", "tumor")).save(tmp_path / "c.json")
    policy = demur.Certificate.load(tmp_path / "c.json").policy()
    is_accepted = policy.accepts(NAMES[Y_PRED], CONFIDENCE)
    assert is_accepted.tolist() == policy.accepts(Y_PRED, CONFIDENCE).tolist()
