from pathlib import Path

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from demur_scoring.images.scan import ImageFile, remove_cross_split_duplicates
from demur_scoring.training.dataset import (
    DIHEDRAL_TRANSFORM_COUNT,
    SPLIT_FRACTIONS,
    ImageDataset,
    split_rows,
)

FRACTIONS = list(SPLIT_FRACTIONS.values())


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 30), min_size=1), st.integers(0, 99))
def test_splits_partition_rows_and_patients(patients, seed):
    patients = np.array(patients)
    splits = split_rows(patients, FRACTIONS, seed)
    assert sorted(np.concatenate(splits)) == list(range(len(patients)))
    assert sum(len(set(patients[rows])) for rows in splits) == len(set(patients))


def test_split_sizes_follow_fractions_and_seed():
    first, repeated, reseeded = (split_rows(np.arange(600), FRACTIONS, seed) for seed in (0, 0, 1))
    assert list(map(len, first)) == [200, 300, 100]
    assert first[0].tolist() == repeated[0].tolist() != reseeded[0].tolist()


def test_duplicate_image_stays_in_first_split():
    files = [ImageFile(Path(), image_hash) for image_hash in ["a", "", "a", "b", "", "b", "c"]]
    assert remove_cross_split_duplicates([[0, 1], [2, 3, 4], [5, 6]], files) == [
        [0, 1],
        [3, 4],
        [6],
    ]


def make_dataset(labels):
    rows = np.arange(len(labels))
    pixels = np.tile(np.arange(12, dtype=np.uint8).reshape(2, 2, 3), (len(rows), 1, 1, 1))
    return ImageDataset(pixels, np.array(labels), rows, rows)


def test_oversampling_balances_classes_and_keeps_all_rows():
    balanced = make_dataset([0] * 10 + [1] * 3).oversample_minority_class(np.random.default_rng(0))
    assert np.bincount(balanced.labels).tolist() == [10, 10]
    assert set(balanced.rows) == set(range(13))


def test_no_batch_has_a_single_image():
    for image_count in range(2, 12):
        sizes = [len(batch.rows) for batch in make_dataset([0] * image_count).iter_batches(2)]
        assert min(sizes) >= 2
        assert sum(sizes) == image_count


def test_dihedral_transforms_are_distinct():
    images = make_dataset([0] * DIHEDRAL_TRANSFORM_COUNT).to_tensor(
        np.arange(DIHEDRAL_TRANSFORM_COUNT)
    )
    assert len(images.unique(dim=0)) == DIHEDRAL_TRANSFORM_COUNT
