"""When the suspension of one policy also applies to another policy of the same model."""

from demur_calibration.certificate import Certificate
from demur_calibration.overlap import datasets_overlap
from demur_calibration.policy import Policy
from demur_calibration.targets import Target


def inherits_suspension(
    certificate: Certificate, policy: Policy, source_certificate: Certificate, source: Policy
) -> bool:
    """Whether `policy` of `certificate` repeats the suspended policy `source`.

    Names, population texts and seeds play no part. On overlapping calibration data, a policy
    repeats `source` if it bounds one of the same rates or answers all that `source` answers.
    On other data, it must answer all of that and claim one of the same rates at least as strictly.
    """
    if certificate.model != source_certificate.model:
        return False
    pairs = [
        (target, source_target)
        for target in policy.targets
        for source_target in source.targets
        if _bound_same_rate(target, source_target)
    ]
    answers_superset = (
        policy.thresholds.negative <= source.thresholds.negative
        and policy.thresholds.positive <= source.thresholds.positive
    )
    if datasets_overlap(certificate.data, source_certificate.data):
        # The other policies of a certificate stay active, and so do their copies.
        is_sibling = not _are_equivalent(policy, source) and any(
            _are_equivalent(policy, other) for other in source_certificate.policies.values()
        )
        return not is_sibling and (answers_superset or bool(pairs))
    # Rounded, because 1 − 0.95 is not 0.05 in floating point.
    return answers_superset and any(
        round(new.tolerance - old.tolerance, 12) <= 0 for new, old in pairs
    )


def _bound_same_rate(one: Target, other: Target) -> bool:
    """True also for complements, such as `fnr` and `sensitivity`."""
    return (one.metric.failure_cells, one.metric.denominator_cells) == (
        other.metric.failure_cells,
        other.metric.denominator_cells,
    )


def _are_equivalent(one: Policy, other: Policy) -> bool:
    return (one.thresholds, one.bounds) == (other.thresholds, other.bounds)
