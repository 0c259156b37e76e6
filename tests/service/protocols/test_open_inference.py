import base64
import gzip
import json

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.service.conftest import sqlite_only
from tests.support.models import make_tile_pixels, make_tile_png
from tests.support.server import Server, make_auth_headers

INFER_PATH = "/v2/models/demur/infer"


@pytest.fixture
def triton(server):
    with InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client


@pytest.fixture
def auth_headers(server):
    return make_auth_headers(server.admin_key)


def build_tensor(name, array, binary=True):
    infer_input = InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return infer_input.set_data_from_numpy(array, binary_data=binary)


def build_image_tensor(*images):
    return build_tensor("image", np.array(images, object))


@sqlite_only
def test_health_and_metadata(triton, auth_headers, certified):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    assert triton.is_model_ready("demur", certified.certificate.id, auth_headers)
    assert not triton.is_model_ready("other", headers=auth_headers)
    assert triton.get_server_metadata(auth_headers)["extensions"] == ["binary_tensor_data"]
    assert triton.get_model_metadata("demur", headers=auth_headers)["versions"] == [
        certified.certificate.id
    ]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_image_files_get_decisions_and_audit_records(triton, auth_headers, http, compression):
    inputs = [
        build_image_tensor(make_tile_png(1), make_tile_png(0), b"not an image"),
        build_tensor("reference", np.array(["a", "b", "c"], object)),
    ]
    result = triton.infer(
        "demur", inputs, headers=auth_headers, request_compression_algorithm=compression
    )
    assert result.as_numpy("decision").tolist() == [b"tumor", b"abstain", b""]
    assert result.as_numpy("abstained").tolist() == [False, True, True]
    assert b"unsupported_image" in result.as_numpy("error")[2]
    logged = http.get(f"/v1/decisions/{result.as_numpy('id')[1].decode()}").json()
    assert (logged["reference"], logged["confidence"]) == ("b", result.as_numpy("confidence")[1])
    assert json.loads(result.as_numpy("guarantee")[1]) == logged["guarantee"]


@pytest.mark.parametrize("binary", [True, False])
@sqlite_only
def test_pixels_and_their_file_get_equal_confidence(triton, auth_headers, http, binary):
    inputs = [build_tensor("pixels", make_tile_pixels(0.1)[None], binary)]
    outputs = [InferRequestedOutput("confidence", binary)]
    result = triton.infer("demur", inputs, outputs=outputs, headers=auth_headers)
    expected = http.post("/v1/predict", content=make_tile_png(0.1)).json()
    assert result.as_numpy("confidence").tolist() == [expected["confidence"]]
    assert json.loads(result.get_response()["parameters"]["guarantee"]) == expected["guarantee"]


@sqlite_only
def test_json_request_in_kserve_format_is_accepted(http):
    data = [base64.b64encode(make_tile_png(0)).decode()]
    image = {"name": "input-0", "shape": [1], "datatype": "BYTES", "data": data}
    body = {"id": "mine", "inputs": [image], "parameters": {"policy": "everything"}}
    result = http.post(INFER_PATH, json=body).json()
    outputs = {output["name"]: output["data"] for output in result["outputs"]}
    assert (result["id"], outputs["abstained"]) == ("mine", [False])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"headers": {}}, "key_missing"),
        ({"model_name": "other"}, "named `demur`"),
        ({"model_version": "1"}, "not the active certificate"),
        ({"inputs": [build_image_tensor(b"not an image")]}, "unsupported_image"),
        ({"inputs": [build_tensor("x", np.zeros((1, 3, 32, 32), np.float32))]}, "normalises"),
        ({"inputs": [build_tensor("x", np.zeros((1, 3, 32, 32), np.uint8))]}, "height, width, 3"),
        ({"outputs": [InferRequestedOutput("logits")]}, "output is unknown"),
    ],
)
@sqlite_only
def test_triton_client_reports_the_cause_of_an_error(triton, auth_headers, arguments, cause):
    valid_arguments = {
        "model_name": "demur",
        "inputs": [build_image_tensor(make_tile_png(1))],
        "headers": auth_headers,
    }
    with pytest.raises(InferenceServerException, match=cause):
        triton.infer(**valid_arguments | arguments)


@sqlite_only
def test_every_input_in_the_metadata_can_be_sent_at_once(triton, auth_headers):
    names = [
        entry["name"]
        for entry in triton.get_model_metadata("demur", headers=auth_headers)["inputs"]
    ]
    values = {"image": make_tile_png(1), "reference": b"case-1", "group": b"slide-1"}
    inputs = [build_tensor(name, np.array([values[name]], object)) for name in names]
    result = triton.infer("demur", inputs, headers=auth_headers, priority=1, timeout=10**6)
    assert (len(inputs), result.as_numpy("decision").tolist()) == (3, [b"tumor"])


@pytest.mark.parametrize(
    ("fields", "query", "cause"),
    [
        ({"parameters": {"polcy": "everything"}}, "", "parameters.polcy"),
        ({"policy": "everything"}, "", "policy"),
        ({"parameters": {"policy": "everything"}}, "?policy=default", "differs"),
    ],
)
@sqlite_only
def test_unknown_or_conflicting_field_is_rejected(http, fields, query, cause):
    data = [base64.b64encode(make_tile_png(0)).decode()]
    image = {"name": "image", "shape": [1], "datatype": "BYTES", "data": data}
    response = http.post(INFER_PATH + query, json={"inputs": [image], **fields})
    assert response.status_code == 422
    assert cause in response.json()["error"]


def test_json_of_many_small_elements_stays_within_the_memory_bound(tmp_path, certified):
    tensor_start = b'{"inputs":[{"name":"x","datatype":"UINT8","shape":[1,1,1,3],"data":['
    requests = [
        (b'{"inputs":[', b"{},", b"{}]}", 413),
        (b'{"inputs":[', b"0,", b"0]}", 400),
        (tensor_start, b"[],", b"[]]}]}", 413),
        (tensor_start, b'"ab",', b'"ab"]}]}', 413),
        (tensor_start, b"999,", b"0]}]}", 400),
        (tensor_start, b"[999,999,9],", b"[]]}]}", 400),
    ]
    with Server(tmp_path, memory_limit_mib=1024, **certified.settings) as server:
        initial_mib = server.get_peak_memory_mib()
        for start, element, end, expected_status in requests:
            body = start + element * (15 * 2**20 // len(element)) + end
            assert server.http.post(INFER_PATH, content=body).status_code == expected_status
        assert server.get_peak_memory_mib() - initial_mib < 350


@sqlite_only
def test_decompression_bomb_is_rejected(http):
    bomb = gzip.compress(bytes(20 * 2**20))
    response = http.post(INFER_PATH, content=bomb, headers={"Content-Encoding": "gzip"})
    assert (response.status_code, list(response.json())) == (413, ["error"])
