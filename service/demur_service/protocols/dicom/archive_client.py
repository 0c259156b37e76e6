"""Forwards reports to the archive (PACS) at DEMUR_REPORT_ARCHIVE_URL."""

import asyncio
import functools
import ssl
from collections.abc import Sequence
from http import HTTPStatus

from pydantic import BaseModel, Field, ValidationError

from demur_core.errors import DemurError, UnavailableError
from demur_service.logging_config import log
from demur_service.protocols.content_negotiation import DICOM_JSON
from demur_service.protocols.dicom.multipart import MultipartEncoder
from demur_service.protocols.dicom.report import Report

_TIMEOUT_S = 30
# "Duplicate SOP instance" of PS3.7, and the code that Azure's DICOM service uses for it.
_DUPLICATE_REASONS = frozenset({0x0111, 45070})


class _Attribute[Value](BaseModel):
    """An attribute in DICOM JSON."""

    values: list[Value] = Field([], alias="Value")


class _FailedInstance(BaseModel):
    reason: _Attribute[int] = Field(_Attribute[int](), alias="00081197")


class _StoreResponse(BaseModel):
    """The failures in a Store Instances Response Module."""

    failed_sop_sequence: _Attribute[_FailedInstance] | None = Field(None, alias="00081198")
    other_failures_sequence: _Attribute[_FailedInstance] | None = Field(None, alias="0008119A")

    def get_failure_reasons(self) -> list[int]:
        """Return each failed instance's FailureReason, or 0 where the archive gives none."""
        sequences = filter(None, (self.failed_sop_sequence, self.other_failures_sequence))
        return [(item.reason.values or [0])[0] for items in sequences for item in items.values]


async def send_reports(dicomweb_url: str, reports: Sequence[Report]) -> None:
    """Store `reports` at `dicomweb_url` by STOW-RS, using no proxy and following no redirect.

    Raises:
        UnavailableError: The archive cannot be reached, or did not store every report.
    """
    import httpx

    encoder = MultipartEncoder()
    body = b"".join(encoder.encode_files(report.file for report in reports))
    headers = {"Content-Type": encoder.content_type, "Accept": DICOM_JSON}
    ssl_context = await asyncio.to_thread(_get_ssl_context)
    try:
        async with httpx.AsyncClient(
            verify=ssl_context, trust_env=False, timeout=_TIMEOUT_S
        ) as client:
            url = f"{dicomweb_url.rstrip('/')}/studies"
            response = await client.post(url, content=body, headers=headers)
    except httpx.HTTPError as error:
        raise _log_and_build_error(f"cannot be reached ({type(error).__name__})") from None
    _check_stored(response.status_code, response.content, len(reports))


def _check_stored(status: int, content: bytes, report_count: int) -> None:
    """Raise unless the archive holds every report. A duplicate is from an earlier attempt."""
    cause = f"responded with status {status}"
    if status not in (HTTPStatus.OK, HTTPStatus.ACCEPTED, HTTPStatus.CONFLICT):
        raise _log_and_build_error(cause)
    try:
        reasons = _StoreResponse.model_validate_json(content).get_failure_reasons()
    except ValidationError:
        # 200 says that all instances were stored, 202 that at least one was, and 409 that none was.
        if status == HTTPStatus.OK or (status == HTTPStatus.ACCEPTED and report_count == 1):
            return
        raise _log_and_build_error(f"{cause}, and its response is not {DICOM_JSON}") from None
    if failures := sorted(set(reasons) - _DUPLICATE_REASONS):
        raise _log_and_build_error(
            f"{cause} and FailureReason {', '.join(map('0x{:04X}'.format, failures))}"
        )
    if status == HTTPStatus.CONFLICT and len(reasons) < report_count:
        raise _log_and_build_error(cause)


@functools.cache
def _get_ssl_context() -> ssl.SSLContext:
    """Return a context with the system's CA certificates, which include a hospital's own."""
    return ssl.create_default_context()


def _log_and_build_error(cause: str) -> DemurError:
    # Omits the URL, which may hold a password, and the response, which may quote a report.
    detail = f"The archive for reports {cause}. Send the instances again."
    log.warning(detail)
    return UnavailableError(detail, code="archive_unavailable", retry_after_s=5)
