"""Label tables and class directories."""

from types import SimpleNamespace

import numpy as np
import pytest

from demur_calibration.tables.image_manifest import read_labelled_images, score_labelled_images
from demur_calibration.tables.score_table import read_score_table
from demur_core.errors import BadInput

LABELS = ("non-tumor", "tumor")


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def test_paths_are_relative_to_the_table(tmp_path):
    (tmp_path / "l.csv").write_text("Path;Label;Patient ID\na\\1.png;TUMOR;p\n/b/2.png;0;q\n")
    images = read_labelled_images(tmp_path / "l.csv", LABELS)
    assert [str(path) for path in images.paths] == [f"{tmp_path}/a/1.png", "/b/2.png"]
    assert (images.y_true.tolist(), images.labels) == ([1, 0], LABELS)
    assert images.columns == ("patient_id",)
    assert images.get_required_column("patient_id").tolist() == ["p", "q"]


def test_directory_is_listed_in_order_without_ignored_files(tmp_path):
    create_files(
        tmp_path, "Tumor/x/b.png", "non-tumor/a", "Tumor/.DS_Store", "Tumor/Thumbs.db", "a.txt"
    )
    images = read_labelled_images(tmp_path, LABELS)
    assert images.paths == [tmp_path / "Tumor/x/b.png", tmp_path / "non-tumor/a"]
    assert images.y_true.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("names", "labels", "message"),
    [
        (["cat/a.png", "dog/b.png"], None, "'cat', 'dog', but it is not clear"),
        (["tumor/a.png", "stroma/b.png"], LABELS, "'stroma', 'tumor', but the labels are"),
        (["tumor/a.png", "b.png"], LABELS, "subdirectory named for its label"),
        ([], LABELS, "subdirectory named for its label"),
        (["tumor/a.png"], ("tumor", "Tumor"), "Two different labels"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, names, labels, message):
    create_files(tmp_path, *names)
    with pytest.raises(BadInput, match=message):
        read_labelled_images(tmp_path, labels)


def test_symbolic_link_cycle_is_rejected(tmp_path):
    create_files(tmp_path, "tumor/a.png")
    (tmp_path / "tumor/loop").symlink_to(tmp_path)
    with pytest.raises(BadInput, match="symbolic link"):
        read_labelled_images(tmp_path, LABELS)


def test_scoring_keeps_every_row_and_every_input_column(tmp_path):
    (tmp_path / "l.csv").write_text("path,label,Reason\na.png,tumor,screening\nb.png,0,pain\n")
    for name in ("a.png", "b.png"):
        (tmp_path / name).touch()
    scorer = SimpleNamespace(
        model=SimpleNamespace(
            fingerprint="abc", labels=LABELS, kind="softmax", training_hashes=None
        ),
        ood_check=None,
        score_files=lambda paths, on_progress: [
            SimpleNamespace(y_pred=1, confidence=0.9, reason=None, image_hash="h1"),
            SimpleNamespace(y_pred=0, confidence=np.nan, reason="blank", image_hash="h2"),
        ],
    )
    score_labelled_images(tmp_path / "l.csv", scorer).write(tmp_path / "scores.csv")
    table = read_score_table(tmp_path / "scores.csv", LABELS)
    np.testing.assert_equal(table.confidence, [0.9, np.nan])
    assert (table.model, table.kind, table.image_hashes.tolist()) == (
        "abc",
        "softmax",
        ["h1", "h2"],
    )
    assert table.columns == ("path", "label", "input_reason")
    assert table.get_required_column("input_reason").tolist() == ["screening", "pain"]
