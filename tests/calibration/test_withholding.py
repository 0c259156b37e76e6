from dataclasses import replace

import numpy as np
import pytest

from demur_calibration.dataset import build_dataset
from demur_calibration.options import CalibrationOptions
from demur_calibration.search.method import Method
from demur_calibration.tables.score_table import to_score_table
from demur_calibration.withholding import (
    encode_withheld_rows,
    find_withheld_rows,
    select_withheld_rows,
)
from demur_core.errors import BadInput
from demur_core.ood_check import OodCheck


def make_table(hashes):
    is_blank = np.array(hashes) == "blank"
    return to_score_table(
        {
            "y_true": np.arange(len(hashes)) % 2,
            "y_pred": np.zeros(len(hashes), int),
            "confidence": np.where(is_blank, np.nan, 0.9),
            "reason": np.where(is_blank, "blank", ""),
            "image_hash": np.array(hashes),
        }
    )


def make_check(table, groups, rows):
    withheld = encode_withheld_rows(table, groups, rows, rows[:5])
    return OodCheck.model_construct(
        withheld=withheld, withheld_by=None if groups is None else "slide"
    )


def test_recurring_blank_images_are_split_and_copies_of_others_are_not():
    table = make_table(["blank"] * 1000 + [f"h{index // 2}" for index in range(2000)])
    rows = select_withheld_rows(table, None, seed=0)
    check = make_check(table, None, rows)
    is_withheld = find_withheld_rows(replace(table, ood_check=check), None, None)
    assert np.flatnonzero(is_withheld).tolist() == sorted(rows)
    assert 160 < is_withheld[:1000].sum() < 240
    assert (is_withheld[1000::2] == is_withheld[1001::2]).all()
    assert set(rows) != set(select_withheld_rows(table, None, seed=1))
    unrelated_table = replace(make_table(["blank"] * 1000 + ["new"]), ood_check=check)
    assert not find_withheld_rows(unrelated_table, None, None).any()


def test_whole_groups_are_withheld_until_there_are_enough_images():
    groups = np.arange(500).repeat(20)
    table = make_table([f"h{index}" for index in range(len(groups))])
    rows = select_withheld_rows(table, groups, seed=0)
    assert np.unique_counts(groups[rows]).counts.tolist() == [20] * 50
    table = replace(table, ood_check=make_check(table, groups, rows))
    assert np.flatnonzero(find_withheld_rows(table, groups, "slide")).tolist() == sorted(rows)
    with pytest.raises(BadInput, match=r"withheld by slide, .* by patient"):
        find_withheld_rows(table, groups // 4, "patient")


def test_part_withheld_by_image_is_refused_by_patient_because_the_rest_is_size_biased():
    """Every second patient has 20 images, of which half are missed: the true `fnr` is 0.25."""
    patients = np.arange(600).repeat(np.tile([2, 20], 300))
    y_true = np.where(patients % 2, 1, np.arange(len(patients)) % 2)
    columns = {
        "y_true": y_true,
        "y_pred": np.where(patients % 2, np.arange(len(patients)) % 2, y_true),
        "confidence": np.full(len(patients), 0.9),
        "image_hash": np.array([f"h{index}" for index in range(len(patients))]),
        "patient": patients,
    }
    table = to_score_table(columns)
    rows = select_withheld_rows(table, None, seed=0)
    with pytest.raises(BadInput, match=r"withheld by image, .* by patient"):
        build_dataset(replace(table, ood_check=make_check(table, None, rows)))

    # The negative control excludes each patient who has a withheld image.
    is_kept = ~np.isin(patients, patients[rows])
    remaining = build_dataset(
        to_score_table({name: values[is_kept] for name, values in columns.items()})
    ).sample
    options = CalibrationOptions.from_options(target=["fnr<=0.1"])
    [spec] = options.parse_policy_specs().values()
    policy = Method.from_options(options).find_policy(remaining, spec, "patient")
    assert policy.thresholds.accepts_one(0, 0.9)


def count_false_certificates(excludes_withheld, trial_count=10):
    """The check accepts the images that it was fitted on, and 2% of new ones."""
    false_count = 0
    for seed in range(trial_count):
        rng, hashes = np.random.default_rng(seed), [f"{seed}-{index}" for index in range(500)]
        table = make_table(hashes)
        rows = select_withheld_rows(table, None, seed)
        is_accepted = rng.random(len(hashes)) < 0.02
        is_accepted[rows] = True
        scored = to_score_table(
            {
                "y_true": table.y_true,
                "y_pred": table.y_true,
                "confidence": np.where(is_accepted, 0.9, np.nan),
                "reason": np.where(is_accepted, "", "unfamiliar"),
                "image_hash": np.array(hashes),
            }
        )
        if excludes_withheld:
            scored = replace(scored, ood_check=make_check(table, None, rows))
        options = CalibrationOptions.from_options(target=["risk<=0.2", "coverage>=0.1"])
        [spec] = options.parse_policy_specs().values()
        sample = build_dataset(scored).sample
        false_count += Method.from_options(options).find_policy(sample, spec, "image") is not None
    return false_count


def test_memorising_check_gives_false_coverage_bound_only_if_search_sees_its_images():
    assert count_false_certificates(excludes_withheld=True) == 0
    assert count_false_certificates(excludes_withheld=False) >= 9
