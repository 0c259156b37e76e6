import pytest
from fhir.resources.R4B.bundle import Bundle
from fhir.resources.R4B.observation import Observation
from fhir.resources.R4B.operationoutcome import OperationOutcome

from demur_calibration.decision import decide
from demur_core.score import Score
from demur_service.protocols import fhir
from demur_service.protocols.content_negotiation import DICOM, FHIR, JSON, select_media_type
from demur_service.protocols.result_fields import DecisionWithLabels
from tests.service.conftest import sqlite_only
from tests.support.certified import make_certificate
from tests.support.images import encode_dicom
from tests.support.models import LABELS, make_tile_png

FHIR_HEADERS = {"Accept": FHIR}


def request_observation(http, image):
    response = http.post("/v1/predict", content=image, headers=FHIR_HEADERS)
    assert response.headers["content-type"] == FHIR
    return Observation.model_validate_json(response.content)


def get_components(observation):
    return {part.code.coding[0].code: part for part in observation.component}


def test_observation_has_its_label_and_bounds(http):
    observation = request_observation(http, make_tile_png(1))
    assert (observation.valueCodeableConcept.text, observation.dataAbsentReason) == (
        "tumor",
        None,
    )
    bound = get_components(observation)["fnr"].valueQuantity
    assert (bound.comparator, float(bound.value)) == ("<=", 0.05)
    assert "at most 5% are missed" in observation.note[0].text
    lookup = http.get(f"/v1/decisions/{observation.id}", headers=FHIR_HEADERS)
    assert Observation.model_validate_json(lookup.content) == observation


@sqlite_only
def test_abstention_has_a_reason_and_no_value(http):
    observation = request_observation(http, make_tile_png(0))
    assert observation.dataAbsentReason.coding[1].code == "low_confidence"
    assert not [name for name in observation.model_dump() if name.startswith("value")]
    assert "threshold" not in get_components(observation)


@sqlite_only
def test_dicom_input_sets_the_subject(http, make_instance):
    observation = request_observation(http, encode_dicom(image := make_instance(1)))
    assert observation.subject.identifier.value == image.PatientID
    assert observation.derivedFrom[0].identifier.value == f"urn:oid:{image.SOPInstanceUID}"


@sqlite_only
def test_errors_are_operation_outcomes(http):
    files = [("file", make_tile_png(-1)), ("file", b"not an image")]
    batch = http.post("/v1/predict/batch", files=files, headers=FHIR_HEADERS)
    resource_types = [
        type(entry.resource) for entry in Bundle.model_validate_json(batch.content).entry
    ]
    assert resource_types == [Observation, OperationOutcome]
    unauthorized = http.post(
        "/v1/predict", headers=FHIR_HEADERS | {"Authorization": "Bearer wrong"}
    )
    assert OperationOutcome.model_validate_json(unauthorized.content).issue[0].code == "login"


def test_demonstration_and_suspension_are_marked_and_markdown_is_escaped():
    certificate = make_certificate("0" * 64, demonstration=True, population="[a](b) <i>")
    active, suspended = (
        Observation.model_validate(
            fhir.build_observation(
                DecisionWithLabels(
                    decide(Score(1, 0.99), certificate, suspended=is_suspended), LABELS
                )
            )
        )
        for is_suspended in (False, True)
    )
    assert active.meta.security[0].code == "HTEST"
    assert active.note[0].text.endswith(r"\[a\](b) \<i\>")
    assert "fnr" not in get_components(suspended)


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", JSON),
        ("*/*", JSON),
        ("text/html", JSON),
        (f"*/*, {FHIR.upper()}; fhirVersion=4.0", FHIR),
        (f"{FHIR};q=0.5, {DICOM}", DICOM),
        (f"{FHIR};q=0", JSON),
    ],
)
def test_accept_header_selects_the_media_type(accept, expected):
    assert select_media_type(accept, JSON, FHIR, DICOM) == expected
