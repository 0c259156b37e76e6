"""The decision rule: from a score and a certified policy to a label or an abstention."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field

from demur_calibration.certificate import Certificate
from demur_calibration.policy import Bound, Policy, Provisional
from demur_calibration.thresholds import Threshold
from demur_calibration.validation import Bools, to_class_array
from demur_core.base_model import FrozenModel
from demur_core.errors import BadInput
from demur_core.ids import generate_id
from demur_core.score import ABSTAIN, DEFAULT_LABELS, GUARANTEE_SUSPENDED, LOW_CONFIDENCE, Score

GUARANTEE_DRIFTED = "guarantee_drifted"
"""The reason of every abstention on a drifted stream."""


class Guarantee(FrozenModel):
    """Certified long-run rates in one population. It says nothing about a single image."""

    certificate: str
    policy: str
    status: Literal["active", "suspended", "drifted"]
    """`drifted`: the caller's recent images are unlike the calibration images."""
    delta: float
    """The maximum probability that calibration issues this policy with any bound false."""
    delta_spent: float | None = Field(None, exclude_if=lambda total: total is None)
    """The total δ, present if other policies were tried on the same data before."""
    unit: str
    """`image`, or the group (such as `patient`) whose average rate is bounded."""
    population: str
    demonstration: bool
    provisional: Provisional | None = Field(None, exclude_if=lambda value: value is None)
    """Present if the bounds are for an unseen site. `delta` then includes `site_probability`."""
    bounds: dict[str, Bound] | None = Field(None, exclude_if=lambda bounds: bounds is None)
    """Absent unless the guarantee is active."""
    subgroups: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """The subgroups in each of which the bounds hold too."""

    @classmethod
    def from_certificate(
        cls, certificate: Certificate, policy_name: str, suspended: bool = False
    ) -> Self:
        """Return the guarantee of the policy `policy_name`, without bounds if `suspended`."""
        policy, spent = certificate.policy(policy_name), certificate.delta_spent
        return cls(
            certificate=certificate.id,
            policy=policy_name,
            status="suspended" if suspended else "active",
            delta=policy.delta,
            delta_spent=spent.total if spent.attempts > len(certificate.policies) else None,
            unit=policy.unit,
            population=certificate.population,
            demonstration=certificate.demonstration,
            provisional=policy.provisional,
            bounds=None if suspended else policy.bounds,
            subgroups=() if suspended else tuple(policy.subgroups),
        )

    def mark_drifted(self) -> Self:
        """Return a copy with the status `drifted` and no bounds."""
        return self.model_copy(update={"status": "drifted", "bounds": None, "subgroups": ()})


class Decision(BaseModel):
    """A label or an abstention, with the guarantee under which it was given."""

    model_config = ConfigDict(frozen=True)

    id: str = Field(description="Identifies this decision in the audit log.")
    decision: str = Field(description="One of the model's labels, or `abstain`.")
    abstained: bool
    reason: str | None = Field(description="Why it abstained: `low_confidence`, `blank`, ...")
    confidence: float | None = Field(
        description="Higher is more confident. Null if an input check rejected the image."
    )
    threshold: Threshold | None = Field(
        description="The minimum confidence for this label; `all` if there is none. "
        "Null on an abstention, since it would reveal the label."
    )
    model: str = Field(description="The fingerprint of the model that scored the image.")
    guarantee: Guarantee
    reference: str | None = Field(default=None, description="The caller's own id, if it sent one.")
    deployment: str | None = Field(
        default=None,
        description="The deployment that answered. Absent in decisions made without a service, "
        "and in those that version 0.1.0 recorded, which belong to `default`.",
        exclude_if=lambda name: name is None,
    )

    def mark_drifted(self) -> Self:
        """Return the abstention that replaces it on a drifted stream, unless it is suspended."""
        if self.guarantee.status == "suspended":
            return self
        abstention = {"decision": ABSTAIN, "abstained": True, "reason": GUARANTEE_DRIFTED}
        update = abstention | {"threshold": None, "guarantee": self.guarantee.mark_drifted()}
        return self.model_copy(update=update)

    def __str__(self) -> str:
        details = [self.reason] if self.reason else []
        if self.confidence is not None:
            details.append(f"confidence {self.confidence:.6g}")
        return f"{self.decision} ({', '.join(details)})"


@dataclass(frozen=True, eq=False)
class PolicyOutcomes:
    """The result of `apply_policy` for each of several scores."""

    decisions: list[str]
    reasons: list[str | None]
    abstained: Bools


def _resolve_outcome(
    label: str, meets_threshold: bool, overriding_reason: str | None
) -> tuple[str, str | None]:
    if overriding_reason is None and meets_threshold:
        return label, None
    return ABSTAIN, overriding_reason or LOW_CONFIDENCE


def apply_policy(
    policy: Policy, labels: Sequence[str], score: Score, suspended: bool = False
) -> tuple[str, str | None]:
    """Decide one image.

    Args:
        policy: Gives the thresholds.
        labels: The names of the negative and the positive class.
        score: The model's score, or the reason why the image was rejected.
        suspended: Whether the guarantee is suspended, so that nothing is answered.

    Returns:
        The label and None, or `abstain` and the reason.
    """
    return _resolve_outcome(
        labels[score.y_pred],
        policy.thresholds.accepts_one(score.y_pred, score.confidence),
        GUARANTEE_SUSPENDED if suspended else score.reason,
    )


def apply_policy_to_arrays(
    policy: Policy,
    labels: Sequence[str],
    y_pred: ArrayLike,
    confidence: ArrayLike,
    rejection_reasons: Iterable[str | None],
) -> PolicyOutcomes:
    """Like `apply_policy`, for scores given as one column for each field of `Score`."""
    predicted = to_class_array(y_pred, "y_pred")
    meets_threshold = policy.thresholds.accepts(predicted, confidence)
    rows = zip(predicted.tolist(), meets_threshold.tolist(), rejection_reasons, strict=True)
    outcomes = [_resolve_outcome(labels[index], meets, reason) for index, meets, reason in rows]
    reasons = [reason for _, reason in outcomes]
    abstained = np.array([reason is not None for reason in reasons], dtype=np.bool_)
    return PolicyOutcomes([decision for decision, _ in outcomes], reasons, abstained)


def decide(
    score: Score,
    certificate: Certificate,
    policy_name: str | None = None,
    reference: str | None = None,
    suspended: bool = False,
    deployment: str | None = None,
) -> Decision:
    """Apply a policy to `score`, and return the decision with a new id and its guarantee.

    Args:
        score: The model's score for one image.
        certificate: The result of `validate_certificate_for_model`.
        policy_name: Default: `default`, or the only policy.
        reference: The caller's own id for the image.
        suspended: Whether the policy's guarantee is suspended.
        deployment: The name of the service's deployment that answers.

    Raises:
        BadInput: The certificate has no such policy, or no model fingerprint.
    """
    policy_name = certificate.resolve_policy_name(policy_name)
    policy = certificate.policies[policy_name]
    decision, reason = apply_policy(policy, certificate.labels, score, suspended)
    return Decision(
        id=generate_id(),
        decision=decision,
        abstained=reason is not None,
        reason=reason,
        confidence=None if score.reason else score.confidence,
        threshold=None if reason else policy.thresholds.get_threshold(score.y_pred),
        model=get_certified_model(certificate),
        guarantee=Guarantee.from_certificate(certificate, policy_name, suspended),
        reference=reference,
        deployment=deployment,
    )


class ModelIdentity(Protocol):
    """The attributes of a model that a certificate is checked against."""

    @property
    def fingerprint(self) -> str: ...
    @property
    def labels(self) -> Sequence[str]: ...


def validate_certificate_for_model(model: ModelIdentity, certificate: Certificate) -> Certificate:
    """Check that `certificate` may be served with `model`.

    Returns:
        A copy with the model's labels, for `decide`. It must not be saved: its id may not match.

    Raises:
        BadInput: The fingerprints or the labels differ.
    """
    fingerprint, labels = get_certified_model(certificate), tuple(model.labels)
    if fingerprint != model.fingerprint:
        raise BadInput(
            f"the certificate is for the model {fingerprint[:12]}, "
            f"but this model is {model.fingerprint[:12]}: their fingerprints differ"
        )
    if certificate.labels not in (labels, DEFAULT_LABELS):
        raise BadInput(f"the certificate's labels are not the model's: {', '.join(labels)}")
    return certificate.model_copy(update={"labels": labels})


def get_certified_model(certificate: Certificate) -> str:
    """Return the certificate's model fingerprint, or raise BadInput if it has none."""
    if certificate.model is None:
        raise BadInput(
            "the certificate carries no model's fingerprint, so it cannot be served: "
            "calibrate from images, or from a table that `demur score` wrote"
        )
    return certificate.model
