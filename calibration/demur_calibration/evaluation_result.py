"""The result of testing a certificate on held-out data, and its text form."""

import math
from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, computed_field

from demur_calibration.estimates import ConfusionCounts, Estimate
from demur_calibration.metrics import METRICS
from demur_calibration.policy import Bound, Counts
from demur_calibration.sample import Sample
from demur_calibration.target_text import DEMONSTRATION_NOTICE, format_bound, format_percent
from demur_calibration.thresholds import Thresholds
from demur_core.base_model import FrozenModel

OUTCOME_DESCRIPTIONS = {
    "supported": "supported: the whole interval meets the bound",
    "consistent": "not contradicted: the interval includes the bound",
    "contradicted": "CONTRADICTED: the whole interval violates the bound",
    "inconclusive": "INCONCLUSIVE: no valid test without a limit on the group size",
    "untested": "untested: its denominator is empty",
}
BoundTestOutcome = Literal["supported", "consistent", "contradicted", "inconclusive", "untested"]


class MetricSummary(FrozenModel):
    """A policy's confusion matrix and estimated rates on one sample."""

    counts: Counts
    units: int
    estimates: dict[str, Estimate]

    @classmethod
    def from_sample(cls, sample: Sample, thresholds: Thresholds, level: float) -> Self:
        """Estimate every metric at `thresholds`, with intervals at the confidence `level`."""
        confusion = ConfusionCounts.from_sample(sample, thresholds)
        estimates = {
            name: confusion.estimate_rate(metric, 1 - level) for name, metric in METRICS.items()
        }
        return cls(
            counts=Counts.from_array(confusion.counts), units=sample.unit_count, estimates=estimates
        )


class BoundTest(FrozenModel):
    """The test of one certified bound on held-out data."""

    metric: str
    bound: Bound
    subgroup: str | None
    prevalence: float | None
    """The stated prevalence to which the data was reweighted."""
    estimate: Estimate
    """The intervals of all of an evaluation's tests hold jointly at its confidence level."""
    verdict: BoundTestOutcome


class PolicyEvaluation(FrozenModel):
    """One policy's tests, and its estimates overall and by subgroup."""

    checks: tuple[BoundTest, ...]
    overall: MetricSummary
    subgroups: dict[str, MetricSummary]


class Evaluation(FrozenModel):
    """The tests and estimates of every policy of a certificate."""

    certificate: str
    demonstration: bool
    provisional: str | None = Field(None, exclude_if=lambda notice: notice is None)
    """The caveat of a certificate for an unseen site, with its probability of a false bound."""
    labels: tuple[str, str]
    unit: str
    """The unit of the certificate's rates."""
    test_unit: str
    """`image`, or the group (such as `patient`) that the intervals take as independent."""
    max_group_size: int | None
    """If rates among images are tested on groups, the maximum group size that the intervals
    assume. Without one, the tests are inconclusive."""
    level: float
    cases: int
    repeats: int | None
    """Rows removed as duplicates of an image. None: there were no image hashes to check."""
    overlap_ruled_out: bool
    """Whether every scored image was compared with every calibration image, by `image_hash`."""
    model_checked: bool
    """Whether both the scores and the certificate name their model."""
    policies: dict[str, PolicyEvaluation]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def contradicted(self) -> bool:
        """Whether the data contradicts any bound."""
        return self._has_verdict("contradicted")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def inconclusive(self) -> bool:
        """Whether any bound could not be tested for lack of `max_group_size`."""
        return self._has_verdict("inconclusive")

    def _has_verdict(self, verdict: BoundTestOutcome) -> bool:
        checks = (check for policy in self.policies.values() for check in policy.checks)
        return any(check.verdict == verdict for check in checks)

    def __str__(self) -> str:
        return format_evaluation(self)


def format_rounded_percent(fraction: float) -> str:
    """Return an estimate as a percentage, with enough digits to differ from 0% and 100%."""
    margin = min(fraction, 1 - fraction)
    if margin <= 0:
        return f"{abs(fraction):.0%}"
    digit_count = max(1, math.ceil(-math.log10(margin)) - 1)
    return f"{fraction:.{min(digit_count, 6)}%}"


def format_estimate(estimate: Estimate) -> str:
    """Return an estimate and its confidence interval as percentages."""
    if estimate.value is None:
        return "no samples"
    if estimate.low == 0 and estimate.high == 1:
        return f"{format_rounded_percent(estimate.value)} (no interval)"
    value, low, high = map(format_rounded_percent, (estimate.value, estimate.low, estimate.high))
    return f"{value} ({low} to {high})"


def format_tested_bound(test: BoundTest) -> str:
    """Return the bound that was tested, such as `fnr at most 2% in site=north`."""
    text = f"{test.metric} {format_bound(test.bound.to_target(test.metric))}"
    text += f" at prevalence {format_percent(test.prevalence)}" if test.prevalence else ""
    return text + (f" in {test.subgroup}" if test.subgroup else "")


def _describe_test_unit(evaluation: Evaluation) -> str:
    unit = evaluation.test_unit
    if evaluation.unit != "image":
        return (
            f"Each rate is the average {evaluation.unit}'s own, not a rate among images; "
            "the counts beside them are of images."
        )
    if unit == "image":
        return "The intervals take images as independent, and are too narrow if they are not."
    if evaluation.max_group_size:
        return (
            f"Rates are among images. The intervals take {unit}s as independent, and hold for a "
            f"population in which none has more than {evaluation.max_group_size:,} images."
        )
    return (
        f"Rates are among images, and the {unit}s differ in their number of images, so one large "
        f"{unit} that the test lacks could reverse any result. To test the bounds, give "
        f"`max_group_size` (--max-group-size), the maximum number of images of a {unit}, or test "
        f"on the same number of images from each {unit}."
    )


def list_caveats(evaluation: Evaluation) -> list[str]:
    """Return the assumptions and the omitted checks of an evaluation, as sentences."""
    notes = [_describe_test_unit(evaluation)]
    if any(check.prevalence for policy in evaluation.policies.values() for check in policy.checks):
        notes.append("Estimates that name no prevalence are at that of the test data.")
    if not evaluation.overlap_ruled_out:
        notes.append(
            "Overlap with the calibration data was not ruled out: the table or the certificate "
            "lacks the hashes of some images."
        )
    if not evaluation.model_checked:
        notes.append("No fingerprint shows that these scores come from the certified model.")
    if evaluation.repeats:
        notes.append(f"{evaluation.repeats:,} repeats of an image were left out.")
    return notes


def format_evaluation(evaluation: Evaluation) -> str:
    """Return an evaluation as text for a terminal."""
    outcome = "CONTRADICT a bound" if evaluation.contradicted else "contradict no bound"
    if evaluation.inconclusive:
        outcome = "are INCONCLUSIVE: they can neither support nor contradict a bound"
    lines = [DEMONSTRATION_NOTICE] if evaluation.demonstration else []
    lines += [evaluation.provisional] if evaluation.provisional else []
    short_id = evaluation.certificate[:12]
    lines.append(f"{evaluation.cases:,} held-out samples {outcome} of certificate {short_id}.")
    for name, policy in evaluation.policies.items():
        lines += ["", f"Policy {name}", *_format_policy_lines(policy, evaluation)]
    return "\n".join([*lines, "", *list_caveats(evaluation)])


def _format_policy_lines(policy: PolicyEvaluation, evaluation: Evaluation) -> list[str]:
    level = format_percent(evaluation.level)
    checks = [
        [
            format_tested_bound(test),
            format_estimate(test.estimate),
            OUTCOME_DESCRIPTIONS[test.verdict],
        ]
        for test in policy.checks
    ]
    estimates = [
        [name, format_estimate(estimate), f"{estimate.events:,} of {estimate.trials:,}"]
        for name, estimate in policy.overall.estimates.items()
    ]
    lines = [
        *_align_columns([["Certified bound", f"Estimate (joint {level} interval)", ""], *checks]),
        "",
        *_align_columns([["Not certified", f"Estimate ({level} interval)", ""], *estimates]),
        "",
        *_align_columns(_build_confusion_rows(policy.overall.counts, evaluation.labels)),
    ]
    if policy.subgroups:
        names = select_subgroup_metrics([check.metric for check in policy.checks])
        rows = [
            [subgroup, *(format_estimate(summary.estimates[name]) for name in names)]
            for subgroup, summary in policy.subgroups.items()
        ]
        lines += ["", *_align_columns([["Estimates by subgroup", *names], *rows])]
    return lines


def select_subgroup_metrics(certified_metrics: Sequence[str]) -> list[str]:
    """Return the names of the metrics to show for each subgroup."""
    return [name for name in METRICS if name in {*certified_metrics, "coverage", "fpr", "fnr"}]


def group_counts_by_true_class(counts: Counts) -> list[list[int]]:
    """Return a row for each true class: predicted negative, predicted positive, abstained."""
    return [
        [counts.tn, counts.fp, counts.abstained_negative],
        [counts.fn, counts.tp, counts.abstained_positive],
    ]


def _build_confusion_rows(confusion: Counts, labels: tuple[str, str]) -> list[list[str]]:
    rows = [["True class", *(f"predicted {label}" for label in labels), "abstained"]]
    for label, counts in zip(labels, group_counts_by_true_class(confusion), strict=True):
        rows.append([label, *(f"{count:,}" for count in counts)])
    return rows


def _align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "   ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
