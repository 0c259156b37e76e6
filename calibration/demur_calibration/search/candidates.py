"""The candidate thresholds of each predicted class, and a monotone path through their pairs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from demur_calibration.metrics import CELLS_BY_PREDICTED_CLASS, ERROR_CELL_BY_PREDICTED_CLASS
from demur_calibration.sample import Sample
from demur_calibration.search.constraints import get_constrained_classes
from demur_calibration.targets import Target
from demur_calibration.thresholds import ACCEPT_ALL
from demur_calibration.validation import Floats, Ints

# Branch points lie at geometrically spaced ranks among all predictions, and among the errors.
PREDICTION_RANK_RATIO = 1.05
ERROR_RANK_RATIO = 1.01
# The window of the local error rate: a minimum error count, plus a fraction of the errors so far.
WINDOW_MIN_ERRORS = 2
WINDOW_ERROR_FRACTION = 0.15
PILOT_THRESHOLD_COUNT = 60
PRIOR_ERROR_COUNT = 1
MIN_ERROR_COUNT_RATIO = 0.3


@dataclass(frozen=True)
class CandidateThresholds:
    """The descending thresholds of one predicted class, with statistics that direct the path."""

    thresholds: Floats
    branch_indices: Ints
    """The indices at which the path may turn. Each depends only on the rows accepted there."""
    error_counts: Ints
    """The number of accepted errors at each branch point."""
    error_rates: Floats
    """At each branch point, an optimistic estimate of the error rate of the next rows."""

    @classmethod
    def from_accept_all(cls) -> Self:
        """Return the single candidate that accepts every prediction."""
        return cls(np.array([ACCEPT_ALL]), np.array([0]), np.array([0]), np.zeros(1))

    @classmethod
    def from_sample(cls, sample: Sample, predicted_class: int) -> Self:
        """Return candidates at preset ranks of `sample`, as Lemma 1 requires."""
        errors = sample.sorted_confidences[ERROR_CELL_BY_PREDICTED_CLASS[predicted_class]]
        confidences = np.sort(_get_class_confidences(sample, predicted_class), kind="stable")
        ranked_errors = errors[-_get_geometric_ranks(len(errors), ERROR_RANK_RATIO)]
        ranked_rows = confidences[-_get_geometric_ranks(len(confidences), PREDICTION_RANK_RATIO)]
        branch_points = np.unique([np.inf, ACCEPT_ALL, *ranked_errors, *ranked_rows])[::-1]
        # Add the lowest threshold that excludes each error: a midpoint, to be robust to rounding.
        next_indices = np.searchsorted(confidences, ranked_errors, side="right")
        has_next = next_indices < len(confidences)
        midpoints = ranked_errors[has_next] / 2 + confidences[next_indices[has_next]] / 2
        thresholds = np.union1d(branch_points, midpoints)[::-1]
        accepted_counts, error_counts = (
            len(values) - np.searchsorted(values, branch_points) for values in (confidences, errors)
        )
        return cls(
            thresholds,
            np.searchsorted(-thresholds, -branch_points),
            error_counts,
            _estimate_local_error_rates(accepted_counts, error_counts),
        )

    @classmethod
    def from_pilot(cls, pilot: Sample, predicted_class: int) -> Self:
        """Return candidates at quantiles of `pilot`, with error rates from a smooth model.

        A pilot is not tested, so all its rows may be used; it has too few errors for local rates.
        """
        all_confidences = np.sort(np.concatenate(pilot.sorted_confidences))
        confidences = _get_class_confidences(pilot, predicted_class)
        if not len(confidences):
            return cls.from_accept_all()
        quantiles = np.linspace(1, 0, PILOT_THRESHOLD_COUNT, endpoint=False) ** 1.5
        thresholds = np.unique([np.inf, ACCEPT_ALL, *np.quantile(confidences, quantiles)])[::-1]

        def compute_error_weights(values: Floats) -> Floats:
            """Errors are assumed to concentrate at low confidence, equally in both classes."""
            percentiles = np.searchsorted(all_confidences, values) / len(all_confidences)
            return 4 * (1.001 - percentiles) ** 3

        error_counts = [
            len(pilot.sorted_confidences[cell]) for cell in ERROR_CELL_BY_PREDICTED_CLASS
        ]
        overall_rate = (sum(error_counts) + 1) / (len(all_confidences) + 2)
        prior_count = PRIOR_ERROR_COUNT * len(pilot) / pilot.unit_count
        expected_count = overall_rate * compute_error_weights(confidences).sum()
        class_factor = (error_counts[predicted_class] + prior_count) / (
            expected_count + prior_count
        )
        error_rates = overall_rate * class_factor * compute_error_weights(thresholds)
        indices = np.arange(len(thresholds))
        return cls(thresholds, indices, np.zeros_like(indices), error_rates)


# For negative and for positive predictions.
CandidatePair = tuple[CandidateThresholds, CandidateThresholds]


def build_candidates(
    sample: Sample,
    targets: Sequence[Target],
    factory: Callable[[Sample, int], CandidateThresholds],
) -> CandidatePair:
    """Call `factory` for each predicted class that `targets` constrain; accept all of any other."""
    negative, positive = (
        factory(sample, predicted_class)
        if is_constrained
        else CandidateThresholds.from_accept_all()
        for predicted_class, is_constrained in enumerate(get_constrained_classes(targets))
    )
    return negative, positive


def build_threshold_path(
    candidates: CandidatePair, get_binding_target: Callable[[int, int], Target]
) -> Ints:
    """Build a path from the highest pair of thresholds to the lowest, one index at a time.

    At each branch point it lowers the threshold that most helps the binding target. That balances
    joint targets, and for `risk` accepts the class with the lower error rate first.

    Args:
        candidates: The thresholds of both predicted classes.
        get_binding_target: Returns the target with the weakest evidence at a pair of indices.

    Returns:
        The negative and the positive threshold indices, with shape (2, path length).
    """
    branches, last_branches = [0, 0], [len(each.branch_indices) - 1 for each in candidates]
    steps: list[int] = []
    while branches != last_branches:
        if branches[0] == last_branches[0] or branches[1] == last_branches[1]:
            predicted_class = int(branches[0] == last_branches[0])
        else:
            target = get_binding_target(
                candidates[0].branch_indices[branches[0]], candidates[1].branch_indices[branches[1]]
            )
            predicted_class = _select_class_to_lower(target, candidates, branches)
        indices, branch = candidates[predicted_class].branch_indices, branches[predicted_class]
        steps += [predicted_class] * (indices[branch + 1] - indices[branch])
        branches[predicted_class] += 1
    positive_indices = np.cumsum([0, *steps])
    return np.stack([np.arange(len(positive_indices)) - positive_indices, positive_indices])


def _select_class_to_lower(target: Target, candidates: CandidatePair, branches: list[int]) -> int:
    error_rates = [candidates[index].error_rates[branches[index]] for index in (0, 1)]
    is_constrained = [cell in target.metric.failure_cells for cell in ERROR_CELL_BY_PREDICTED_CLASS]
    if not all(is_constrained):
        constrained = is_constrained.index(True)
        # `ppv` and `npv` gain only from their own class, while its error rate is within tolerance.
        is_predictive_value = (
            target.metric.denominator_cells == CELLS_BY_PREDICTED_CLASS[constrained]
        )
        if is_predictive_value and error_rates[constrained] < target.tolerance:
            return constrained
        return 1 - constrained
    error_counts = [candidates[index].error_counts[branches[index]] for index in (0, 1)]
    # Exploration: a class with early errors may have a low error rate at lower confidences.
    if min(error_counts) < MIN_ERROR_COUNT_RATIO * max(error_counts):
        return error_counts.index(min(error_counts))
    return error_rates.index(min(error_rates))


def _get_class_confidences(sample: Sample, predicted_class: int) -> Floats:
    cells = sorted(CELLS_BY_PREDICTED_CLASS[predicted_class])
    return np.concatenate([sample.sorted_confidences[cell] for cell in cells])


def _get_geometric_ranks(count: int, ratio: float) -> Ints:
    """Return the ranks floor(`ratio` ** i) up to `count`. No rank's value depends on `count`."""
    ranks = np.unique(np.floor(ratio ** np.arange(np.log(count + 1) / np.log(ratio) + 1)))
    return ranks[ranks <= count].astype(np.int64)


def _estimate_local_error_rates(accepted_counts: Ints, error_counts: Ints) -> Floats:
    window = WINDOW_MIN_ERRORS + WINDOW_ERROR_FRACTION * error_counts
    starts = np.maximum(np.searchsorted(error_counts, error_counts - window, side="right") - 1, 0)
    window_errors = error_counts - error_counts[starts]
    window_rows = accepted_counts - accepted_counts[starts] + 1
    # One standard error low: the estimate of a class is not updated while the path avoids it.
    return np.asarray((window_errors - np.sqrt(window_errors)) / window_rows)
