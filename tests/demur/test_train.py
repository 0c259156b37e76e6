import json

import polars as pl
import pytest

from demur_scoring.model.artifact import Model
from tests.demur.cli_runner import run_demur
from tests.support.models import make_model, write_labelled_directory

FAST_TRAINING_OPTIONS = [
    "--labels",
    "non-tumor,tumor",
    "--epochs",
    2,
    "--learning-rate",
    0.003,
    "--batch-size",
    8,
]


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    return write_labelled_directory(tmp_path_factory.mktemp("tiles"), 360)


def write_label_table(tiles, path, column):
    """Four tiles per value of `column`. The first 40 tiles recur under other values."""
    files = sorted(tiles.glob("*/*"), key=lambda file: file.name)
    files += files[:40]
    rows = [(str(file), file.parent.name, f"p{n // 4}") for n, file in enumerate(files)]
    pl.DataFrame(rows, ["path", "label", column], orient="row").write_csv(path)
    return path


def test_train_certifies_and_evaluates_model_that_predicts(tiles, tmp_path):
    output_directory = tmp_path / "model"
    result = run_demur(
        "train",
        "--images",
        tiles,
        *FAST_TRAINING_OPTIONS,
        "--unit=image",
        "--target=risk<=10%",
        "--out",
        output_directory,
        "--json",
    )
    assert result.exit_code == 0, result.stderr
    summary = json.loads(result.stdout)
    certificate = summary["certificate"]
    assert certificate["model"] == Model.load(output_directory).fingerprint
    assert certificate["data"]["training_overlap_checked"]
    assert certificate["data"]["cases"] == 180
    assert sum(summary["evaluation"]["policies"]["default"]["overall"]["counts"].values()) == 60
    assert (
        ": tumor ("
        in run_demur("predict", *tiles.glob("tumor/0000*"), "--model", output_directory).stdout
    )
    rerun = run_demur("train", "--images", tiles, *FAST_TRAINING_OPTIONS, "--out", output_directory)
    assert (rerun.exit_code, Model.load(output_directory).fingerprint) == (2, certificate["model"])


def test_splits_are_disjoint_and_infeasible_target_keeps_model(tiles, tmp_path):
    table, output_directory = (
        write_label_table(tiles, tmp_path / "labels.csv", "patient"),
        tmp_path / "model",
    )
    result = run_demur(
        "train",
        "--images",
        table,
        *FAST_TRAINING_OPTIONS,
        "--target",
        "fnr<=0.1%",
        "--out",
        output_directory,
    )
    assert result.exit_code == 3, result.stderr
    splits = [pl.read_csv(path) for path in (output_directory / "parts").iterdir()]
    assert len(splits) == 3
    for column in ("patient", "path"):
        assert (
            sum(split[column].n_unique() for split in splits)
            == pl.concat(splits)[column].n_unique()
        )
    assert (
        pl.read_csv(output_directory / "scores.csv")["model"][0]
        == Model.load(output_directory).fingerprint
    )
    assert not (output_directory / "certificate.json").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--target", "fnr<=0.1"], "unit of independence is not stated"),
        (["--unit", "image", "--target", "fnr<2000"], "below 1"),
        (["--unit", "image", "--epochs", 0], "epochs"),
        (["--unit", "image", "--subgroup", "site"], "site"),
    ],
)
def test_invalid_options_are_rejected_before_training(tiles, tmp_path, options, cause):
    table = write_label_table(tiles, tmp_path / "labels.csv", "slide")
    result = run_demur(
        "train", "--images", table, *FAST_TRAINING_OPTIONS, *options, "--out", tmp_path / "model"
    )
    assert result.exit_code == 2
    assert cause in result.stderr
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("tuning_count", "expected_case_count"), [(0, 324), (20, 340)])
def test_quantize_certifies_the_new_model_on_images_that_did_not_tune_it(
    tiles, tmp_path, tuning_count, expected_case_count
):
    model, output_directory = make_model(tmp_path / "fp32"), tmp_path / "int8"
    options = [
        "--model",
        model.directory,
        "--unit=image",
        "--target=risk<=5%",
        "--out",
        output_directory,
        "--json",
    ]
    if tuning_count:  # The same images as the first of `tiles`.
        options += ["--tuning-images", write_labelled_directory(tmp_path / "tuning", tuning_count)]
    result = run_demur("quantize", "--images", tiles, *options)
    assert result.exit_code == 0, result.stderr
    certificate, int8 = json.loads(result.stdout), Model.load(output_directory)
    assert certificate["model"] == int8.fingerprint != model.fingerprint
    assert (int8.config.precision, certificate["data"]["cases"]) == ("int8", expected_case_count)


def test_splits_keep_each_subdirectory_whole(tmp_path):
    # The directory above the images is named like a label, and must not be taken for one.
    directory = write_labelled_directory(tmp_path / "tumor", 120)
    for index, path in enumerate(sorted(directory.glob("*/*"))):
        (patient_directory := path.parent / f"P{index % 30}").mkdir(exist_ok=True)
        path.move_into(patient_directory)
    options = ["--group-by=subdirectory", "--target=risk<=0.1%", "--out", tmp_path / "model"]
    result = run_demur("train", "--images", directory, *FAST_TRAINING_OPTIONS, *options)
    assert (result.exit_code, "60 samples of 15 image groups" in result.stderr) == (3, True)
    splits = [pl.read_csv(path) for path in (tmp_path / "model/parts").iterdir()]
    assert sorted(split["subdirectory"].n_unique() for split in splits) == [5, 10, 15]
