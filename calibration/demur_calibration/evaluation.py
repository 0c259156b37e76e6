"""The test of a certificate on labelled held-out data."""

import math
from collections.abc import Sequence

import numpy as np

from demur_calibration.attempt_log import AttemptLog, load_dataset_signature
from demur_calibration.certificate import Certificate
from demur_calibration.estimates import ConfusionCounts, Estimate
from demur_calibration.evaluation_data import GroupingOptions, build_test_dataset
from demur_calibration.evaluation_result import (
    BoundTest,
    BoundTestOutcome,
    Evaluation,
    MetricSummary,
    PolicyEvaluation,
)
from demur_calibration.policy import Bound, Policy
from demur_calibration.sample import Sample
from demur_calibration.tables.column_mapping import ColumnMapping
from demur_calibration.tables.image_manifest import ScoringModel
from demur_calibration.tables.score_table import ScoreSource, to_score_table
from demur_calibration.targets import Target
from demur_calibration.thresholds import Thresholds
from demur_core.errors import BadInput

DEFAULT_CONFIDENCE_LEVEL = 0.95


def evaluate(
    certificate: Certificate,
    table: ScoreSource,
    *,
    subgroups: Sequence[str] = (),
    group_by: str | None = None,
    unit: str | None = None,
    max_group_size: int | None = None,
    level: float = DEFAULT_CONFIDENCE_LEVEL,
    model: ScoringModel | None = None,
    attempt_log: AttemptLog | None = None,
    **column_options: str | None,
) -> Evaluation:
    """Test every bound of every policy, and estimate every metric.

    Args:
        certificate: The certificate to test.
        table: A held-out score table: a path, a data frame or a dict of columns.
        subgroups: Further columns to give estimates for.
        group_by: The column of patient ids, or `subdirectory`. Default: the certificate's own
            group column, or `patient`.
        unit: `image` states that the rows are independent.
        max_group_size: The maximum number of images in a group of the test population. Groups of
            unequal size need it to test a certificate by image.
        level: The joint confidence level of the bounds' intervals.
        model: Supplies the class names, and the training images to reject.
        attempt_log: Holds the image fingerprints that do not fit in a large certificate.
        **column_options: As in `read_score_table`.

    Raises:
        BadInput: The unit of independence is not stated, the table does not fit the certificate,
            or it includes calibration data.
    """
    if not 0.5 <= level < 1:
        raise BadInput(f"the level must be at least 0.5 and below 1, such as 0.95, not {level}")
    table = to_score_table(table, certificate.labels, ColumnMapping.from_options(**column_options))
    grouping = GroupingOptions.from_options(
        group_by=group_by, unit=unit, max_group_size=max_group_size
    )
    dataset = build_test_dataset(certificate, table, grouping, subgroups, model)
    calibration_dataset = load_dataset_signature(certificate.data, attempt_log)
    if dataset.signature.overlaps(calibration_dataset):
        raise BadInput(
            "the table's rows include calibration data: the thresholds were fitted on that data, "
            "so a test needs held-out data"
        )
    sample, policies = dataset.sample, certificate.policies
    alpha_per_test = (1 - level) / sum(
        len(_list_hypotheses(policy)) for policy in policies.values()
    )
    return Evaluation(
        certificate=certificate.id,
        demonstration=certificate.demonstration,
        provisional=certificate.provisional_notice,
        labels=(model.labels[0], model.labels[1]) if model else certificate.labels,
        unit=certificate.unit,
        test_unit=dataset.unit,
        max_group_size=None if sample.max_group_size == math.inf else sample.max_group_size,
        level=level,
        cases=len(sample),
        repeats=dataset.data.repeats,
        overlap_ruled_out=dataset.signature.is_complete and calibration_dataset.is_complete,
        model_checked=bool(table.model and certificate.model),
        policies={
            name: PolicyEvaluation(
                checks=_test_bounds(policy, sample, alpha_per_test),
                overall=MetricSummary.from_sample(sample, policy.thresholds, level),
                subgroups=summarize_subgroups(sample, policy.thresholds, level),
            )
            for name, policy in policies.items()
        },
    )


def summarize_subgroups(
    sample: Sample, thresholds: Thresholds, level: float
) -> dict[str, MetricSummary]:
    """Return `MetricSummary.from_sample` for each subgroup of `sample`, by name."""
    return {
        name: MetricSummary.from_sample(sample.select_rows(mask), thresholds, level)
        for name, mask in sample.subgroups.items()
    }


def _list_hypotheses(policy: Policy) -> list[tuple[str | None, Target, float | None]]:
    """Return each (subgroup, target, prevalence) to test.

    A rate is monotone in the prevalence, so a range is tested at its two ends.
    """
    return [
        (subgroup, target, prevalence)
        for subgroup in [None, *policy.subgroups]
        for target in policy.targets
        for prevalence in (
            sorted({target.prevalence.low, target.prevalence.high}) if target.prevalence else [None]
        )
    ]


def _test_bounds(policy: Policy, sample: Sample, alpha: float) -> tuple[BoundTest, ...]:
    empty_mask = np.zeros(len(sample), dtype=np.bool_)
    counts_by_subgroup: dict[str | None, ConfusionCounts] = {
        name: ConfusionCounts.from_sample(
            sample.select_rows(sample.subgroups.get(name, empty_mask)), policy.thresholds
        )
        for name in policy.subgroups
    }
    counts_by_subgroup[None] = ConfusionCounts.from_sample(sample, policy.thresholds)
    tests = []
    for subgroup, target, prevalence in _list_hypotheses(policy):
        estimate = counts_by_subgroup[subgroup].estimate_rate(target.metric, alpha, prevalence)
        tests.append(
            BoundTest(
                metric=target.metric.name,
                bound=Bound.from_target(target),
                subgroup=subgroup,
                prevalence=prevalence,
                estimate=estimate,
                verdict=_classify_estimate(
                    target, estimate, counts_by_subgroup[subgroup].has_intervals
                ),
            )
        )
    return tuple(tests)


def _classify_estimate(target: Target, estimate: Estimate, has_interval: bool) -> BoundTestOutcome:
    if estimate.value is None:
        return "untested"
    if not has_interval:
        return "inconclusive"
    if estimate.low <= target.level <= estimate.high:
        return "consistent"
    meets_bound = (estimate.low > target.level) == target.metric.higher_is_better
    return "supported" if meets_bound else "contradicted"
