import numpy as np
import pytest

from demur_scoring.input_checks.ood_detector import OodDetector
from demur_scoring.input_checks.ood_fit import REJECTED_FRACTION, fit_ood_check


def fit_detector(embeddings, groups=None):
    return OodDetector.from_check(fit_ood_check(embeddings, embeddings[0], "training", groups))


def get_rejected_fraction(detector, embeddings):
    return np.mean(detector.compute_distances(embeddings) > 1)


@pytest.mark.parametrize(("count", "width"), [(80, 128), (600, 16)])
def test_limit_holds_for_new_samples(count, width):
    rng = np.random.default_rng(0)
    fractions = [
        get_rejected_fraction(fit_detector(samples[:count]), samples[count:])
        for samples in rng.standard_t(5, (8, count + 500, width))
    ]
    assert REJECTED_FRACTION / 4 < np.mean(fractions) < 2 * REJECTED_FRACTION


def test_limit_holds_for_new_groups_only_if_groups_are_given():
    rng = np.random.default_rng(0)
    groups = np.arange(230).repeat(10)
    samples = rng.normal(size=(230, 32))[groups] + 0.3 * rng.normal(size=(len(groups), 32))
    assert get_rejected_fraction(fit_detector(samples[:300], groups[:300]), samples[300:]) < 0.06
    assert get_rejected_fraction(fit_detector(samples[:300]), samples[300:]) > 0.9


def test_space_between_clusters_is_rejected():
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(400, 8)) + rng.choice([-10, 10], (400, 1))
    assert get_rejected_fraction(fit_detector(samples), rng.normal(size=(50, 8))) == 1


def test_copies_do_not_count_and_constant_features_are_accepted():
    samples = np.random.default_rng(0).normal(size=(100, 4)) * [1, 1, 0, 0]
    assert fit_ood_check(samples[:10].repeat(50, axis=0), samples[0], "training") is None
    assert get_rejected_fraction(fit_detector(samples), samples + 1e-6) < 0.05


def test_distance_does_not_depend_on_batch():
    samples = np.random.default_rng(0).normal(size=(300, 128))
    detector = fit_detector(samples)
    singly = [detector.compute_distances(row[None])[0] for row in samples]
    assert detector.compute_distances(samples).tolist() == singly
