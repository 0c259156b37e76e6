"""Decisions and errors as FHIR R4 resources."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

from demur_core.errors import (
    AuthenticationError,
    BadInput,
    DemurError,
    ImageError,
    LimitExceededError,
    NotFoundError,
    PermissionDeniedError,
    TooManyRequestsError,
    UnavailableError,
)
from demur_service.protocols.dicom.instance_metadata import read_instance_metadata
from demur_service.protocols.result_fields import (
    CodedField,
    DecisionWithLabels,
    strip_control_characters,
)

Resource = dict[str, Any]

# The private code systems are UUIDs, since the project owns no domain name.
SYSTEM = "urn:uuid:6f1c1d0e-5b0a-4c56-9d0b-8a3e7c2f4b19"
LABEL_SYSTEM = "urn:uuid:0b8f6a52-3d47-4e1b-a6c9-52d9e0c7f813"
_HL7_CODE_SYSTEMS = "http://terminology.hl7.org/CodeSystem"
# The first match counts, so subclasses come first.
_ISSUE_TYPES = {
    AuthenticationError: "login",
    PermissionDeniedError: "forbidden",
    NotFoundError: "not-found",
    LimitExceededError: "too-long",
    TooManyRequestsError: "throttled",
    UnavailableError: "transient",
    BadInput: "invalid",
    DemurError: "exception",
}
_MARKDOWN_SYNTAX = re.compile(r"[\\`*_~\[\]<>&|#]")


def build_bundle(
    results: Sequence[DecisionWithLabels | DemurError], images: Sequence[bytes]
) -> Resource:
    """Return a Bundle of each image's Observation or OperationOutcome, in order."""
    resources = (
        build_operation_outcome(result)
        if isinstance(result, DemurError)
        else build_observation(result, image)
        for result, image in zip(results, images, strict=True)
    )
    entries = [{"fullUrl": uuid.uuid4().urn, "resource": resource} for resource in resources]
    return {"resourceType": "Bundle", "type": "collection", "entry": entries}


def build_operation_outcome(error: DemurError) -> Resource:
    """Return `error`, which has passed `sanitize_error`, as an OperationOutcome."""
    details = {"coding": [{"system": SYSTEM, "code": error.code}], "text": str(error)}
    issue_type = next(name for base, name in _ISSUE_TYPES.items() if isinstance(error, base))
    issue = {"severity": "error", "code": issue_type, "details": details}
    return {"resourceType": "OperationOutcome", "issue": [issue]}


def build_observation(result: DecisionWithLabels, image: bytes = b"") -> Resource:
    """Return `result` as an Observation, with a subject if `image` is a DICOM file."""
    decision = result.decision
    resource = {
        "resourceType": "Observation",
        "id": decision.id,
        "identifier": [{"system": SYSTEM, "value": decision.id}],
        "status": "preliminary",  # No person has verified it.
        "category": [
            _build_concept(f"{_HL7_CODE_SYSTEMS}/observation-category", "imaging", "Imaging")
        ],
        "code": _build_concept(SYSTEM, "decision", "Image classification with abstention"),
        "issued": result.decided_at.isoformat(timespec="milliseconds"),
        "device": {"identifier": {"system": SYSTEM, "value": decision.model}, "display": "demur"},
        "note": [{"text": _MARKDOWN_SYNTAX.sub(r"\\\g<0>", result.to_text())}],
        "component": list(
            map(_build_component, result.get_image_fields() + result.get_shared_fields())
        ),
        **_build_subject(image),
    }
    if decision.reason:
        absent_reason = _build_concept(
            f"{_HL7_CODE_SYSTEMS}/data-absent-reason", "asked-declined", "Asked But Declined"
        )
        absent_reason["coding"].append({"system": SYSTEM, "code": decision.reason})
        resource["dataAbsentReason"] = absent_reason | {"text": f"Abstained: {decision.reason}"}
    else:
        code = " ".join(strip_control_characters(decision.decision).split())
        resource["valueCodeableConcept"] = _build_concept(
            LABEL_SYSTEM, code, strip_control_characters(decision.decision)
        )
    if decision.guarantee.demonstration:
        test_data = {"system": f"{_HL7_CODE_SYSTEMS}/v3-ActReason", "code": "HTEST"}
        resource["meta"] = {"security": [test_data]}
    return resource


def _build_subject(image: bytes) -> Resource:
    """Return the `subject` and `derivedFrom` elements, where `image` is DICOM and has them."""
    try:
        metadata = read_instance_metadata(image)
    except ImageError:
        return {}
    instance = {"system": "urn:dicom:uid", "value": f"urn:oid:{metadata.instance_uid}"}
    elements: Resource = {"derivedFrom": [{"identifier": instance}]}
    if patient_id := strip_control_characters(metadata.patient_and_study.get("PatientID", "")):
        identifier: Resource = {"value": patient_id}
        if issuer := strip_control_characters(
            metadata.patient_and_study.get("IssuerOfPatientID", "")
        ):
            identifier["assigner"] = {"display": issuer}
        elements["subject"] = {"type": "Patient", "identifier": identifier}
    return elements


def _build_component(field: CodedField) -> Resource:
    code = _build_concept(SYSTEM, field.code, field.meaning)
    if isinstance(field.value, bool):
        return {"code": code, "valueBoolean": field.value}
    if isinstance(field.value, str):
        return {"code": code, "valueString": field.value}
    quantity = {"value": field.value, "system": "http://unitsofmeasure.org", "code": "1"}
    if field.comparator:
        quantity["comparator"] = field.comparator
    return {"code": code, "valueQuantity": quantity}


def _build_concept(system: str, code: str, display: str) -> Resource:
    return {"coding": [{"system": system, "code": code, "display": display}], "text": display}
