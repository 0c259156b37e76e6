"""Guarantees and metrics as text for clinicians."""

from collections.abc import Sequence

from demur_calibration.decision import Guarantee
from demur_calibration.metrics import Metric
from demur_calibration.policy import format_subgroups
from demur_calibration.target_text import (
    DEMONSTRATION_NOTICE,
    describe_target,
    format_percent,
    format_provisional_notice,
    substitute_labels,
)

DRIFT_WARNING = (
    "Warning: drift. These images are unlike the calibration images, so no bound may hold for them."
)
METRIC_TITLES = {
    "risk": "Error rate",
    "fp": "False positives, of all answers",
    "fn": "False negatives, of all answers",
    "fpr": "False positive rate",
    "fnr": "False negative rate",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "coverage": "Coverage",
    "miss": "Missed, of all positives",
}


def format_metric_title(name: str) -> str:
    """Return the title of the metric `name`, followed by `name` if the two differ."""
    title = METRIC_TITLES[name]
    return title if title.lower() == name else f"{title} ({name})"


def describe_metric(metric: Metric, labels: Sequence[str]) -> str:
    """Return the definition of `metric`, with `labels` as the class names."""
    template = f"Of {metric.denominator_text}, the fraction that {metric.numerator_text}"
    return substitute_labels(template, labels)


def format_guarantee(guarantee: Guarantee, labels: Sequence[str]) -> str:
    """Return a decision's guarantee as lines of text, with `labels` as the class names."""
    lines = [DEMONSTRATION_NOTICE] if guarantee.demonstration else []
    name = f"Certificate {guarantee.certificate[:12]}, policy {guarantee.policy}"
    if guarantee.bounds is None:
        return "\n".join(
            [*lines, f"{name}, is {guarantee.status}: nothing is answered or guaranteed."]
        )
    lines.append(f"{name} (δ = {format_percent(guarantee.delta)}), for: {guarantee.population}")
    if guarantee.provisional:
        notice = format_provisional_notice(guarantee.provisional.site_count, guarantee.delta)
        lines.append(f"  {notice}")
    for metric, bound in guarantee.bounds.items():
        description = describe_target(bound.to_target(metric), labels, guarantee.unit)
        lines.append(f"  {metric}: {description}")
    if guarantee.subgroups:
        lines.append(f"  {format_subgroups(guarantee.subgroups)}")
    if guarantee.delta_spent:
        lines.append(f"  {format_total_delta(guarantee.delta_spent)}")
    return "\n".join(lines)


def format_total_delta(delta_spent: float) -> str:
    """Return the sentence that states a guarantee's `delta_spent`."""
    total = format_percent(delta_spent)
    return f"With the other attempts on the same data, the δ spent is {total}."
