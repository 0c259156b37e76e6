import base64
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from demur_service.limits import MAX_BATCH_IMAGES
from tests.service.conftest import sqlite_only
from tests.support.models import make_tile_png
from tests.support.server import make_auth_headers

TUMOR, HEALTHY, AMBIGUOUS = make_tile_png(1), make_tile_png(-1), make_tile_png(0)


def encode_flat_png(mode, size_px):
    file = io.BytesIO()
    Image.new(mode, (size_px, size_px), "white").save(file, "PNG")
    return file.getvalue()


def build_file_fields(*images):
    return [("file", ("Doe_Jane.png", image)) for image in images]


def test_accepted_decision_has_its_threshold_and_guarantee(http, certified):
    decision = http.post("/v1/predict", content=TUMOR).json()
    assert decision.pop("confidence") > 0.99
    assert len(decision.pop("id")) == 32
    assert decision == {
        "deployment": "default",
        "decision": "tumor",
        "abstained": False,
        "reason": None,
        "threshold": pytest.approx(0.85),
        "model": certified.model.fingerprint,
        "reference": None,
        "guarantee": {
            "certificate": certified.certificate.id,
            "policy": "default",
            "status": "active",
            "delta": 0.005,
            "unit": "image",
            "population": "made-up tiles",
            "demonstration": False,
            "bounds": {"fnr": {"at_most": 0.05}},
        },
    }


@sqlite_only
def test_abstention_has_its_reason(http):
    ambiguous = http.post("/v1/predict", content=AMBIGUOUS).json()
    assert (ambiguous["decision"], ambiguous["reason"]) == ("abstain", "low_confidence")
    assert ambiguous["threshold"] is None
    assert 0.5 <= ambiguous["confidence"] < 0.7
    blank = http.post("/v1/predict?policy=everything", content=encode_flat_png("RGB", 32)).json()
    assert (blank["decision"], blank["reason"], blank["confidence"]) == ("abstain", "blank", None)


@sqlite_only
def test_policy_parameter_selects_the_policy(http):
    decision = http.post("/v1/predict?policy=everything", content=AMBIGUOUS).json()
    assert (decision["abstained"], decision["threshold"]) == (False, "all")
    assert decision["guarantee"]["bounds"] == {"ppv": {"at_least": 0.8}}
    error = http.post("/v1/predict?policy=other", content=TUMOR).json()
    assert (error["status"], error["code"]) == (422, "unknown_policy")
    assert "default, everything" in error["detail"]


@sqlite_only
def test_empty_policy_is_rejected_instead_of_selecting_the_default(http):
    files = build_file_fields(TUMOR)
    data = [base64.b64encode(TUMOR).decode()]
    body = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": data}]}
    for response in [
        http.post("/v1/predict?policy=", content=TUMOR),
        http.post("/v1/predict?policy=", files=files),
        http.post("/v1/predict", files=files, data={"policy": ""}),
        http.post("/v1/predict/batch?policy=", files=files),
        http.post("/v1/predict/batch", files=files, data={"policy": ""}),
        http.post("/v2/models/demur/infer?policy=", json=body),
        http.post("/v2/models/demur/infer", json=body | {"parameters": {"policy": ""}}),
    ]:
        assert response.status_code == 422, response.request.url
        assert "unknown_policy" in response.text
        assert "`policy` is empty" in response.text


@sqlite_only
def test_confidence_is_equal_for_raw_form_and_batch_requests(http):
    raw = http.post("/v1/predict", content=AMBIGUOUS).json()
    form = http.post("/v1/predict", files=build_file_fields(AMBIGUOUS)).json()
    batch = http.post("/v1/predict/batch", files=build_file_fields(TUMOR, AMBIGUOUS)).json()[
        "results"
    ]
    assert raw["confidence"] == form["confidence"] == batch[1]["confidence"]


def test_concurrent_requests_each_get_their_own_decision(http):
    def predict_image(index):
        image = (HEALTHY, TUMOR, AMBIGUOUS)[index % 3]
        decision = http.post(f"/v1/predict?reference={index}", content=image).json()
        return decision["reference"], decision["decision"]

    with ThreadPoolExecutor(12) as pool:
        decisions = list(pool.map(predict_image, range(150)))
    assert decisions == [(str(n), ("non-tumor", "tumor", "abstain")[n % 3]) for n in range(150)]


@pytest.mark.parametrize(
    ("image", "statuses"),
    [
        (b"", {415, 422}),
        (b"text", {415}),
        (TUMOR[:200], {422}),
        (encode_flat_png("1", 6000), {413}),
    ],
    ids=["empty", "text", "truncated", "too many pixels"],
)
@sqlite_only
def test_unreadable_image_gets_a_problem_document(http, image, statuses):
    response = http.post("/v1/predict", content=image)
    assert response.status_code == response.json()["status"]
    assert response.status_code in statuses
    assert response.headers["content-type"] == "application/problem+json"


def test_unreadable_image_fails_no_other_in_its_batch(http):
    files = build_file_fields(TUMOR, b"text", HEALTHY, TUMOR[:200], AMBIGUOUS)
    response = http.post("/v1/predict/batch", files=files, data={"reference": list("abcde")})
    results = response.json()["results"]
    outcomes = [result.get("decision") or result["status"] for result in results]
    assert outcomes == ["tumor", 415, "non-tumor", 422, "abstain"]
    assert [result["reference"] for result in results[::2]] == ["a", "c", "e"]


@sqlite_only
def test_invalid_forms_are_rejected(http):
    def get_status(path="/v1/predict/batch", **request):
        return http.post(path, **request).status_code

    assert get_status(files=build_file_fields(b"") * (MAX_BATCH_IMAGES + 1)) == 413
    assert get_status("/v1/predict", files=build_file_fields(TUMOR, TUMOR)) == 413
    assert get_status(files={"image": TUMOR}) == 422
    assert get_status(files=build_file_fields(TUMOR) * 3, data={"group": ["a", "b"]}) == 422
    assert get_status(files=build_file_fields(TUMOR), data={"reference": "x" * 257}) == 422
    assert get_status(content=TUMOR) == 415
    complete_request = http.build_request(
        "POST", "/v1/predict/batch", files=build_file_fields(TUMOR, HEALTHY)
    )
    headers = {"content-type": complete_request.headers["content-type"]}
    assert get_status(content=complete_request.read()[:-100], headers=headers) == 422


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.text(max_size=256, min_size=1))
def test_decision_lookup_preserves_any_reference(http, reference):
    decision = http.post("/v1/predict", params={"reference": reference}, content=AMBIGUOUS).json()
    assert decision["reference"] == reference
    assert http.get(f"/v1/decisions/{decision['id']}").json() == decision


def test_client_sees_only_its_own_decisions(http, new_key):
    owner_headers, other = make_auth_headers(new_key()["key"]), make_auth_headers(new_key()["key"])
    path = (
        "/v1/decisions/"
        + http.post("/v1/predict", content=TUMOR, headers=owner_headers).json()["id"]
    )
    assert [http.get(path, headers=h).status_code for h in (owner_headers, other, {})] == [
        200,
        404,
        200,
    ]


def test_logs_contain_no_file_name_or_group(server, http):
    for group in ("patient-77", "patient-77", "patient-78"):
        http.post(
            "/v1/predict", files=build_file_fields(TUMOR), data={"group": group}
        ).raise_for_status()
    http.post("/v1/predict?group=patient-79", content=b"text")
    exported = server.run_command("audit", "export").stdout
    first, same, other = (json.loads(r)["body"]["group_hash"] for r in exported.split("\n")[-4:-1])
    assert first == same != other
    for secret in ("Doe_Jane", "patient-7", server.admin_key):
        assert secret not in exported + server.output + http.get("/metrics").text


def test_idempotent_retry_returns_the_first_decision(http, new_key):
    headers = {"Idempotency-Key": "once"}
    with ThreadPoolExecutor(6) as pool:
        decisions = list(
            pool.map(lambda _: http.post("/v1/predict", content=TUMOR, headers=headers), range(6))
        )
    assert len({decision.raise_for_status().text for decision in decisions}) == 1
    conflicting = http.post("/v1/predict", content=HEALTHY, headers=headers)
    assert conflicting.json()["code"] == "idempotency_key_reused"
    other_key_response = http.post(
        "/v1/predict", content=HEALTHY, headers=headers | make_auth_headers(new_key()["key"])
    )
    assert other_key_response.json()["decision"] == "non-tumor"


def test_idempotent_batch_retry_returns_the_first_decisions(http):
    request = {
        "files": build_file_fields(TUMOR, b"text", TUMOR),
        "headers": {"Idempotency-Key": "batch"},
    }
    first, second = (http.post("/v1/predict/batch", **request).json() for _ in range(2))
    assert first == second
    assert first["results"][0]["id"] != first["results"][2]["id"]
