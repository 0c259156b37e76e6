import io
from datetime import UTC, datetime

import highdicom
import pydicom
import pytest
import requests
from dicomweb_client import DICOMwebClient

from tests.service.conftest import sqlite_only
from tests.support import orthanc
from tests.support.images import encode_dicom
from tests.support.models import make_tile_png
from tests.support.postgres import find_free_port
from tests.support.server import Server, make_auth_headers

REPORT_HEADERS = {"Accept": "application/dicom"}


def create_client(server, key):
    return DICOMwebClient(f"{server.url}/dicomweb", headers=make_auth_headers(key))


def get_measurement_group(report):
    [group] = highdicom.sr.ComprehensiveSR.from_dataset(
        report
    ).content.get_image_measurement_groups()
    return group


def get_evaluations(report):
    evaluations = get_measurement_group(report).get_qualitative_evaluations()
    return {evaluation.name.value: evaluation.value.value for evaluation in evaluations}


def get_measurements(report):
    return {
        measurement.name.value: measurement.value
        for measurement in get_measurement_group(report).get_measurements()
    }


def request_report(http, image):
    response = http.post("/v1/predict", content=encode_dicom(image), headers=REPORT_HEADERS)
    return highdicom.sr.srread(io.BytesIO(response.raise_for_status().content))


@sqlite_only
def test_report_states_the_decision_and_refers_to_its_image(http, make_instance):
    for blueness, label in ((1, "tumor"), (1, "tumor"), (-1, "non-tumor")):
        report = request_report(http, image := make_instance(blueness))
        assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
        assert (report.PatientName, report.StudyInstanceUID) == (
            "Secret^Zoë",
            image.StudyInstanceUID,
        )
        [source] = get_measurement_group(report).source_images
        assert source.referenced_sop_instance_uid == image.SOPInstanceUID
        assert get_evaluations(report)["decision"] == label
        logged = http.get(
            f"/v1/decisions/{get_measurement_group(report).tracking_identifier}"
        ).json()
        assert get_measurements(report)["confidence"] == pytest.approx(logged["confidence"])
        assert get_measurements(report)["fnr"] == 0.05


@pytest.mark.parametrize("offset", [None, "+0530", "-0800", "invalid"])
@sqlite_only
def test_report_states_the_time_of_the_decision_with_its_utc_offset(http, make_instance, offset):
    start = datetime.now(UTC)
    report = request_report(http, make_instance(1, TimezoneOffsetFromUTC=offset))
    text = report.ContentDate + report.ContentTime + report.TimezoneOffsetFromUTC
    assert start <= datetime.strptime(text, "%Y%m%d%H%M%S.%f%z") <= datetime.now(UTC)
    is_valid = offset not in (None, "invalid")
    assert report.TimezoneOffsetFromUTC == (offset if is_valid else f"{start.astimezone():%z}")


@sqlite_only
def test_store_response_is_xml_on_request(server, make_instance):
    valid, foreign = make_instance(1), make_instance(1, StudyInstanceUID="2.25.1")
    headers = make_auth_headers(server.admin_key) | {"Accept": "application/dicom+xml"}
    session, media_types = requests.Session(), []
    session.hooks["response"] = lambda response, **_: media_types.append(
        response.headers["Content-Type"]
    )
    client = DICOMwebClient(f"{server.url}/dicomweb", session=session, headers=headers)
    stored = client.store_instances([valid, foreign], valid.StudyInstanceUID)
    assert media_types == ["application/dicom+xml"]
    assert stored.ReferencedSOPSequence[0].ReferencedSOPInstanceUID == valid.SOPInstanceUID
    assert stored.FailedSOPSequence[0].ReferencedSOPInstanceUID == foreign.SOPInstanceUID


@sqlite_only
def test_empty_policy_is_rejected(http, make_instance):
    part = encode_dicom(make_instance(1))
    body = b"--b\r\nContent-Type: application/dicom\r\n\r\n%s\r\n--b--" % part
    headers = {"Content-Type": "multipart/related; boundary=b"}
    response = http.post("/dicomweb/studies?policy=", content=body, headers=headers)
    assert (response.status_code, response.json()["code"]) == (422, "unknown_policy")


@sqlite_only
def test_abstention_report_has_no_finding(http, make_instance):
    report = request_report(http, make_instance(0))
    assert get_evaluations(report).items() >= {
        ("decision", "abstain"),
        ("reason", "low_confidence"),
    }
    assert get_measurement_group(report).finding_type is None
    assert "threshold" not in get_measurements(report)
    assert (
        http.post("/v1/predict", content=make_tile_png(1), headers=REPORT_HEADERS).status_code
        == 415
    )


def test_reports_are_retrievable_only_by_their_sender(server, make_instance, new_key):
    client, images = create_client(server, new_key()["key"]), [make_instance(1), make_instance(0)]
    study = images[0].StudyInstanceUID
    stored = client.store_instances(images)
    client.store_instances(images, study)
    assert len(client.retrieve_study(study)) == 2
    decisions = []
    for image, entry in zip(images, stored.ReferencedSOPSequence, strict=True):
        assert entry.ReferencedSOPInstanceUID == image.SOPInstanceUID
        [reference] = entry.ReferencedInstanceSequence
        report = client.retrieve_instance(
            study, reference.SeriesInstanceUID, reference.ReferencedSOPInstanceUID
        )
        decisions.append(get_evaluations(report)["decision"])
    assert decisions == ["tumor", "abstain"]
    with pytest.raises(requests.HTTPError, match="404"):
        create_client(server, server.admin_key).retrieve_study(study)
    with pytest.raises(requests.HTTPError, match="401"):
        create_client(server, "not-a-key").store_instances(images)


def test_invalid_instance_fails_alone_and_no_identifier_is_stored(server, http, make_instance):
    valid, truncated = make_instance(1), make_instance(1)
    truncated.PixelData = truncated.PixelData[:100]
    foreign = make_instance(1, StudyInstanceUID="2.25.1")
    stored = create_client(server, server.admin_key).store_instances(
        [valid, truncated, foreign], valid.StudyInstanceUID
    )
    assert len(stored.ReferencedSOPSequence) == 1
    causes = [entry.TextValue for entry in stored.FailedSOPSequence]
    assert ["damaged_image" in causes[0], "wrong_study" in causes[1]] == [True, True]
    stored_texts = [
        *causes,
        server.output,
        http.get("/metrics").text,
        server.run_command("audit", "export").stdout,
    ]
    stored_texts += [file.read_text("latin-1") for file in server.home.glob("demur.db*")]
    assert not [text for text in stored_texts if "Secret" in text or valid.StudyInstanceUID in text]


@pytest.mark.parametrize(
    ("content_type", "status"),
    [
        ("application/dicom", 415),
        ("multipart/related", 400),
        ("multipart/related; boundary=b", 400),
    ],
)
@sqlite_only
def test_invalid_multipart_body_is_rejected(http, content_type, status):
    headers = {"Content-Type": content_type}
    assert http.post("/dicomweb/studies", content=b"--b\r\n", headers=headers).status_code == status


@pytest.mark.skipif(not orthanc.IS_INSTALLED, reason="Orthanc is not installed")
def test_orthanc_sends_an_image_and_stores_its_report(tmp_path, certified, make_instance):
    port, image = find_free_port(), pydicom.dcmread(io.BytesIO(encode_dicom(make_instance(1))))
    archive_url = f"http://demur:archive-password@127.0.0.1:{port}/dicom-web"
    with Server(tmp_path, report_archive_url=archive_url, **certified.settings) as server:
        (client := create_client(server, server.admin_key)).set_http_retry_params(retry=False)
        with pytest.raises(requests.HTTPError, match="503"):
            client.store_instances([image])
        assert "archive-password" not in server.output
        remote = {
            "Url": f"{server.url}/dicomweb/",
            "HttpHeaders": make_auth_headers(server.admin_key),
        }
        with orthanc.run_orthanc(tmp_path, port, "archive-password", {"demur": remote}) as pacs:
            study = pacs.post("/instances", content=encode_dicom(image)).json()["ParentStudy"]
            pacs.post(
                "/dicom-web/servers/demur/stow", json={"Resources": [study]}
            ).raise_for_status()
            assert len(pacs.get("/patients").json()) == 1
            [report_id] = pacs.post(
                "/tools/find", json={"Level": "Instance", "Query": {"Modality": "SR"}}
            ).json()
            assert pacs.get(f"/instances/{report_id}/study").json()["ID"] == study
            report = highdicom.sr.srread(
                io.BytesIO(pacs.get(f"/instances/{report_id}/file").content)
            )
        assert get_evaluations(report)["decision"] == "tumor"
        assert (
            len(server.run_command("audit", "export", "--kind", "decision").stdout.splitlines())
            == 1
        )


def test_dicom_reference_setting_exposes_the_uid_to_reviewers(tmp_path, certified, make_instance):
    with Server(tmp_path, dicom_reference="study", **certified.settings) as server:
        create_client(server, server.admin_key).store_instances([image := make_instance(0)])
        [review] = server.http.get("/v1/reviews").json()["cases"]
    assert review["reference"] == image.StudyInstanceUID
