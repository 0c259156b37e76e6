"""Targets and rates as text."""

from collections.abc import Sequence

from demur_calibration.targets import Target
from demur_core.score import DEFAULT_LABELS

DEMONSTRATION_NOTICE = "DEMONSTRATION: not for clinical use."


def substitute_labels(template: str, labels: Sequence[str]) -> str:
    """Replace `{negative}` and `{positive}` in `template` with the two `labels`."""
    return template.format(negative=labels[0], positive=labels[1])


def format_percent(fraction: float) -> str:
    """Return `fraction` as a percentage, unrounded: a rounded bound is another guarantee."""
    return f"{100 * fraction:.10g}%"


def format_provisional_notice(site_count: int, delta: float) -> str:
    """Return the caveat of a guarantee for an unseen site, whose error probability is `delta`."""
    return (
        f"PROVISIONAL: for an unseen site that is exchangeable with the {site_count} calibration "
        f"sites. The probability of a false bound there is at most {format_percent(delta)}. "
        "Calibrate on the site's own data to replace it."
    )


def format_target(target: Target) -> str:
    """Return a target as `fnr<=2%`, which the command line and the console's form both accept."""
    operator = ">=" if target.metric.higher_is_better else "<="
    return f"{target.metric.name}{operator}{format_percent(target.level)}"


def format_bound(target: Target) -> str:
    """Return the target's bound, such as `at most 2%`."""
    direction = "at least" if target.metric.higher_is_better else "at most"
    return f"{direction} {format_percent(target.level)}"


def describe_target(
    target: Target, labels: Sequence[str] = DEFAULT_LABELS, unit: str = "image"
) -> str:
    """Return a target as one sentence for a clinician.

    Args:
        target: The bound, and the prevalence at which it holds.
        labels: The names of the negative and the positive class.
        unit: `image`, or the group whose average rate is bounded.
    """
    metric = target.metric
    template = f"of {metric.denominator_text}, {format_bound(target)} {metric.numerator_text}."
    text = substitute_labels(template, labels)
    if target.prevalence:
        ends = dict.fromkeys(map(format_percent, (target.prevalence.low, target.prevalence.high)))
        text = f"where {' to '.join(ends)} of samples are {labels[1]}: {text}"
    if unit != "image" and target.prevalence:
        text = f"from the average {unit}'s rates in each true class, and {text}"
    elif unit != "image":
        text = f"for the average {unit}, {text}"
    return text[0].upper() + text[1:]
