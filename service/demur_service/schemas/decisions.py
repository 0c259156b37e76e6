"""The input of a prediction, the response to a batch, and the audit record of a decision."""

from dataclasses import dataclass

from pydantic import BaseModel, Field

from demur_calibration.decision import Decision
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.problem import ProblemDocument

DECISION_KIND = "decision"
"""The `kind` of the audit records whose body is a DecisionAuditRecord."""


@dataclass(frozen=True, slots=True)
class PredictionInput:
    """An image file, with the caller's id for it and its group (a patient or a slide)."""

    image: bytes
    reference: str | None = None
    group: str | None = None


class BatchResults(BaseModel):
    """The decision or the error of each file, in request order."""

    results: list[Decision | ProblemDocument]


class DecisionAuditRecord(BaseModel):
    """The stored form of a decision. It holds no pixels, file name or unhashed group."""

    response: Decision
    y_pred: int | None
    """Stored for recalibration even on an abstention, when it is returned to no caller."""
    image_sha256: str
    group_hash: str | None
    request_id: str | None
    was_drifted: bool = Field(default=False, exclude_if=lambda was_drifted: not was_drifted)
    """Whether the key was drifted before this request, which exempts it from the label monitor."""
    ood_distance: float | None = Field(default=None, exclude_if=lambda distance: distance is None)
    """`Score.ood_distance`, from which a calibration on exported scores fits a drift reference."""
    is_unfamiliar: bool = Field(default=False, exclude_if=lambda is_unfamiliar: not is_unfamiliar)
    """Whether the out-of-distribution check rejected it, which a drifted `response` hides."""

    @property
    def deployment(self) -> str:
        """The deployment that answered. Records of version 0.1.0 name none."""
        return self.response.deployment or DEFAULT_DEPLOYMENT

    def get_request_fingerprint(self) -> tuple[str | None, ...]:
        """Return the values that a retry with the same Idempotency-Key must repeat."""
        response = self.response
        return self.image_sha256, self.group_hash, response.reference, response.guarantee.policy
