"""Archive responses that Orthanc never gives, from a stub server on loopback."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from demur_core.errors import DemurError
from demur_service.protocols.dicom.archive_client import send_reports
from demur_service.protocols.dicom.report import Report

STORED_WITH_WARNING = {"00081199": {"vr": "SQ", "Value": [{"00081196": {"Value": [45063]}}]}}


def make_failures(*reasons, tag="00081198"):
    items = [{"00081197": {"vr": "US", "Value": [reason]}} for reason in reasons]
    return {tag: {"vr": "SQ", "Value": items}}


def send_to_archive(status, response, report_count):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(response).encode())

    reports = [Report("2.25.1", "2.25.2", f"2.25.{index}", b"") for index in range(report_count)]
    with HTTPServer(("127.0.0.1", 0), Handler) as archive:
        archive.timeout = 60
        thread = threading.Thread(target=archive.handle_request)
        thread.start()
        try:
            asyncio.run(send_reports(f"http://127.0.0.1:{archive.server_port}", reports))
        except DemurError as error:
            return f"{error.code}: {error}"
        finally:
            thread.join()
    return "stored"


@pytest.mark.parametrize(
    ("status", "response", "report_count", "expected"),
    [
        (202, STORED_WITH_WARNING, 2, "stored"),
        (202, "no DICOM JSON", 1, "stored"),
        (202, STORED_WITH_WARNING | {"00081198": {"vr": "SQ"}}, 2, "stored"),
        (202, STORED_WITH_WARNING | make_failures(45070), 2, "stored"),
        (409, make_failures(45070, 0x0111), 2, "stored"),
        (202, STORED_WITH_WARNING | make_failures(0xA700), 2, "FailureReason 0xA700"),
        (202, make_failures(0xA700), 1, "FailureReason 0xA700"),
        (200, make_failures(0x0110), 1, "FailureReason 0x0110"),
        (202, make_failures(0xC000, tag="0008119A"), 2, "FailureReason 0xC000"),
        (202, "no DICOM JSON", 2, "is not application/dicom+json"),
        (409, make_failures(45070, 0x0110), 2, "FailureReason 0x0110"),
        (409, make_failures(45070), 2, "archive_unavailable"),
        (409, {}, 1, "archive_unavailable"),
        (500, make_failures(45070), 1, "status 500"),
    ],
)
def test_reports_count_as_stored_only_if_the_archive_holds_all(
    status, response, report_count, expected
):
    assert expected in send_to_archive(status, response, report_count)
