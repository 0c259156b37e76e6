"""The coded fields and the text of a decision, shared by DICOM SR and FHIR."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from demur_calibration.decision import Decision
from demur_calibration.reporting.text import format_total_delta
from demur_calibration.target_text import describe_target, format_percent, format_provisional_notice
from demur_calibration.thresholds import ACCEPT_ALL

_ValuesByConcept = dict[tuple[str, str], str | bool | float | None]


@dataclass(frozen=True)
class CodedField:
    """A named value. `code` is in demur's private coding scheme, and is stable across versions."""

    code: str
    meaning: str
    value: str | bool | float
    comparator: Literal["<=", ">="] | None = None


@dataclass(frozen=True)
class DecisionWithLabels:
    """A decision, with the class labels of the model that made it."""

    decision: Decision
    labels: tuple[str, str]

    @property
    def decided_at(self) -> datetime:
        """The timestamp in the decision's id, so that a retry gives the same document."""
        return datetime.fromtimestamp(int(self.decision.id[:12], 16) / 1000, UTC)

    def get_image_fields(self) -> list[CodedField]:
        """Return the fields that are specific to this image."""
        confidence = ("confidence", "Confidence (a score, not a probability)")
        reference = ("reference", "Caller's reference")
        return _build_coded_fields(
            {confidence: self.decision.confidence, reference: self.decision.reference}
        )

    def get_shared_fields(self) -> list[CodedField]:
        """Return the fields common to all images with this outcome, including the guarantee."""
        decision, guarantee = self.decision, self.decision.guarantee
        threshold = "all" if decision.threshold == ACCEPT_ALL else decision.threshold
        values: _ValuesByConcept = {
            ("threshold", "Confidence threshold for this label"): threshold,
            ("deployment", "Deployment"): decision.deployment,
            ("model", "Model fingerprint"): decision.model,
            ("certificate", "Certificate"): guarantee.certificate,
            ("policy", "Policy"): guarantee.policy,
            ("status", "Status of the guarantee"): guarantee.status,
            ("delta", "Maximum probability that a certified bound is false"): guarantee.delta,
            (
                "delta-spent",
                "Total delta of all calibrations on the same data",
            ): guarantee.delta_spent,
            ("unit", "Unit of the guarantee"): guarantee.unit,
            ("population", "Population of the guarantee"): guarantee.population,
            ("subgroups", "Subgroups in which the guarantee also holds"): "; ".join(
                guarantee.subgroups
            ),
            ("demonstration", "Demonstration, not for clinical use"): guarantee.demonstration,
        }
        if guarantee.provisional:
            values["provisional", "Provisional: for a site without its own calibration"] = True
        fields = _build_coded_fields(values)
        for metric, bound in (guarantee.bounds or {}).items():
            bound_value = bound.to_target(metric).level
            if bound.at_most is None:
                fields.append(
                    CodedField(metric, f"Certified lower bound on {metric}", bound_value, ">=")
                )
            else:
                fields.append(
                    CodedField(metric, f"Certified upper bound on {metric}", bound_value, "<=")
                )
            for extreme, prevalence in zip(("min", "max"), bound.prevalence or (), strict=False):
                meaning = f"The {extreme}imum prevalence for the bound on {metric}"
                fields.append(CodedField(f"{metric}-prev-{extreme}", meaning, prevalence))
        return fields

    def to_text(self) -> str:
        """Return the guarantee as text, which does not reveal an abstention's predicted class."""
        reason, guarantee = self.decision.reason, self.decision.guarantee
        sentences = ["A demonstration: not for clinical use."] if guarantee.demonstration else []
        if reason:
            sentences.append(f"The model abstains ({reason}): a person must read this image.")
        if not guarantee.bounds:
            return " ".join(
                [*sentences, f"The guarantee is {guarantee.status}, and nothing is certified."]
            )
        if provisional := guarantee.provisional:
            sentences.append(format_provisional_notice(provisional.site_count, guarantee.delta))
        sentences.append(
            f"Certified, except with a probability of at most {format_percent(guarantee.delta)}:"
        )
        for metric, bound in guarantee.bounds.items():
            sentences.append(describe_target(bound.to_target(metric), self.labels, guarantee.unit))
        if guarantee.delta_spent:
            sentences.append(format_total_delta(guarantee.delta_spent))
        sentences += [
            f"These are long-run rates by {guarantee.unit}, and say nothing of this one image.",
            f"Population: {guarantee.population}",
        ]
        return strip_control_characters(" ".join(sentences))


def strip_control_characters(text: str) -> str:
    """Return `text` trimmed, with spaces for the characters that DICOM and FHIR forbid."""
    if not text.isprintable():
        text = "".join(character if character.isprintable() else " " for character in text)
    return text.strip()


def _build_coded_fields(values: _ValuesByConcept) -> list[CodedField]:
    """Return a field for each value that is neither None nor empty."""
    fields = []
    for (code, meaning), raw_value in values.items():
        value = strip_control_characters(raw_value) if isinstance(raw_value, str) else raw_value
        if value is not None and value != "":
            fields.append(CodedField(code, meaning, value))
    return fields
