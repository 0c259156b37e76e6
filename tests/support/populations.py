"""Synthetic populations with exactly known rates, and counts of false policies on them."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import demur
from demur_calibration.metrics import NEGATIVE_CELLS, POSITIVE_CELLS, Cell

DELTA = 0.2


@dataclass(frozen=True)
class Population:
    """`mass[cell, level]` has the probabilities of the accepted cells; confidence is `level`."""

    mass: np.ndarray

    @classmethod
    def from_error_rates(
        cls, negative_errors, positive_errors, predicted_positive=0.5, levels=2000
    ):
        """Each predicted class's error rate is a number, or a function of confidence in [0, 1]."""
        grid = np.linspace(0, 1, levels)
        fn, fp = (
            np.broadcast_to(errors(grid) if callable(errors) else errors, levels)
            for errors in (negative_errors, positive_errors)
        )
        negative_fraction, positive_fraction = 1 - predicted_positive, predicted_positive
        return cls(
            np.stack(
                [
                    negative_fraction * (1 - fn),
                    positive_fraction * fp,
                    negative_fraction * fn,
                    positive_fraction * (1 - fp),
                ]
            )
            / levels
        )

    def draw_sample(self, rng, size):
        indices = rng.choice(self.mass.size, size, p=self.mass.ravel())
        cells, levels = np.divmod(indices, self.mass.shape[1])
        return cells // 2, cells % 2, levels.astype(float)

    def compute_cell_probabilities(self, thresholds):
        levels = np.arange(self.mass.shape[1])
        tn, fp, fn, tp = (
            self.mass[c, levels >= thresholds.get_threshold(c % 2)].sum() for c in range(4)
        )
        return np.array(
            [tn, fp, fn, tp, self.mass[:2].sum() - tn - fp, self.mass[2:].sum() - fn - tp]
        )

    def violates_policy(self, policy):
        table = self.compute_cell_probabilities(policy.thresholds)
        return any(is_target_violated(target, table) for target in policy.targets)


def is_target_violated(target, table):
    tables = [table]
    if target.prevalence:
        endpoints = (target.prevalence.low, target.prevalence.high)
        tables = [reweight_to_prevalence(table, prevalence) for prevalence in endpoints]
    metric = target.metric
    return any(
        metric.count_failures(t) > target.tolerance * metric.count_trials(t) + 1e-12 for t in tables
    )


def reweight_to_prevalence(table, prevalence):
    scaled = np.zeros(len(Cell))
    for cells, fraction in (
        (sorted(NEGATIVE_CELLS), 1 - prevalence),
        (sorted(POSITIVE_CELLS), prevalence),
    ):
        scaled[cells] = fraction * table[cells] / table[cells].sum()
    return scaled


def try_certify(*arrays, **options):
    try:
        return demur.certify(*arrays, **{"delta": DELTA, "kind": "score", **options})
    except demur.NotCertifiable:
        return None


def count_false_trials(trial, trial_count):
    """Count the seeds for which `trial(rng)` reports a false policy."""
    return sum(bool(trial(np.random.default_rng(seed))) for seed in range(trial_count))


def count_false_policies(population, size, trial_count, **options):
    def trial(rng):
        policy = try_certify(*population.draw_sample(rng, size), **options)
        return policy and population.violates_policy(policy)

    return count_false_trials(trial, trial_count)


def get_max_false_policy_count(trial_count):
    """Return the 99.5th percentile of the count of false policies, if their rate is DELTA."""
    return stats.binom.ppf(0.995, trial_count, DELTA)


def make_binormal_scores(size, seed=0, prevalence=0.4, separation=3.0):
    """Return the labels, predictions and softmax confidences of an accurate classifier."""
    rng = np.random.default_rng(seed)
    y_true = (rng.random(size) < prevalence).astype(int)
    margin = (y_true - 0.5) * separation + rng.normal(size=size)
    return y_true, (margin > 0).astype(int), 1 / (1 + np.exp(-separation * abs(margin)))
