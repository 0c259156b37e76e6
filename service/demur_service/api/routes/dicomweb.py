"""DICOMweb routes: STOW-RS receives images, and WADO-RS returns their reports."""

import asyncio
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from demur_core.errors import DemurError, NotFoundError
from demur_core.extras import require_extra
from demur_service.api.dependencies import (
    DEPLOYMENT_PARAMETER,
    RuntimeDependency,
    get_caller,
    get_deployment,
    get_header,
)
from demur_service.api.forms import BINARY_SCHEMA
from demur_service.api.prediction import attach_labels_to_results, predict_inputs
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.concurrency import run_in_codec_thread
from demur_service.limits import MAX_BATCH_BYTES, MAX_TEXT_CHARACTERS
from demur_service.protocols.content_negotiation import DICOM_JSON, DICOM_XML, select_media_type
from demur_service.protocols.dicom import stow
from demur_service.protocols.dicom.archive_client import send_reports
from demur_service.protocols.dicom.instance_metadata import UID_PATTERN
from demur_service.protocols.dicom.multipart import MULTIPART, MultipartEncoder, parse_boundary
from demur_service.protocols.dicom.report import build_report
from demur_service.protocols.dicom.report_store import EncryptedReportStore
from demur_service.runtime import Runtime
from demur_service.schemas.decisions import PredictionInput
from demur_service.storage import drift_states

STUDIES_PATH = "/dicomweb/studies"

_STORE_REQUEST = {
    "parameters": [DEPLOYMENT_PARAMETER],
    "requestBody": {"required": True, "content": {MULTIPART: {"schema": BINARY_SCHEMA}}},
}
_STORE_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": description, "content": {DICOM_JSON: {}, DICOM_XML: {}}}
    for status, description in {
        200: "Every instance got a decision.",
        202: "Some instances failed.",
        409: "All instances failed.",
    }.items()
} | describe_error_responses(400, 404, 415, 501)
_RETRIEVE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {MULTIPART: {}}},
    **describe_error_responses(404, 501),
}

router = APIRouter(prefix=STUDIES_PATH, tags=["dicomweb"], default_response_class=Response)


async def _get_report_store(request: Request, runtime: RuntimeDependency) -> EncryptedReportStore:
    require_extra("dicom")
    api_secret = get_header(request, b"authorization").partition(" ")[2].strip()
    return EncryptedReportStore(runtime.blob_store, api_secret)


_ReportStoreDependency = Annotated[EncryptedReportStore, Depends(_get_report_store)]
_UidParameter = Annotated[str, Path(pattern=UID_PATTERN)]
_PolicyParameter = Annotated[str | None, Query(max_length=MAX_TEXT_CHARACTERS)]


@router.post("", responses=_STORE_RESPONSES, openapi_extra=_STORE_REQUEST)
@declare_route(roles={"client"}, body="batch", max_body_bytes=MAX_BATCH_BYTES)
async def store_instances(
    request: Request,
    runtime: RuntimeDependency,
    report_store: _ReportStoreDependency,
    policy: _PolicyParameter = None,
) -> Response:
    """Decide on each instance, and create its Structured Report. No image is stored."""
    return await _process_store_request(request, runtime, report_store, policy, None)


@router.post("/{study}", responses=_STORE_RESPONSES, openapi_extra=_STORE_REQUEST)
@declare_route(roles={"client"}, body="batch", max_body_bytes=MAX_BATCH_BYTES)
async def store_study(
    study: _UidParameter,
    request: Request,
    runtime: RuntimeDependency,
    report_store: _ReportStoreDependency,
    policy: _PolicyParameter = None,
) -> Response:
    """Like `POST /dicomweb/studies`, but an instance of another study fails."""
    return await _process_store_request(request, runtime, report_store, policy, study)


@router.get("/{study}", responses=_RETRIEVE_RESPONSES)
@declare_route(roles={"client"})
def retrieve_study(study: _UidParameter, report_store: _ReportStoreDependency) -> Response:
    """Return the reports on the instances of a study that this key sent."""
    return _stream_reports(report_store, study)


@router.get("/{study}/series/{series}", responses=_RETRIEVE_RESPONSES)
@declare_route(roles={"client"})
def retrieve_series(
    study: _UidParameter, series: _UidParameter, report_store: _ReportStoreDependency
) -> Response:
    """Return this key's reports in one series of reports."""
    return _stream_reports(report_store, study, series)


@router.get("/{study}/series/{series}/instances/{instance}", responses=_RETRIEVE_RESPONSES)
@declare_route(roles={"client"})
def retrieve_instance(
    study: _UidParameter,
    series: _UidParameter,
    instance: _UidParameter,
    report_store: _ReportStoreDependency,
) -> Response:
    """Return one of this key's reports."""
    return _stream_reports(report_store, study, series, instance)


async def _process_store_request(
    request: Request,
    runtime: Runtime,
    report_store: EncryptedReportStore,
    policy: str | None,
    study: str | None,
) -> Response:
    boundary = parse_boundary(get_header(request, b"content-type"))
    instances = await run_in_codec_thread(
        stow.read_instances, await request.body(), boundary, study
    )
    await _build_reports(request, runtime, instances, policy)
    if reports := [instance.report for instance in instances if instance.report]:
        await asyncio.to_thread(report_store.store_reports, reports)
        if archive_url := runtime.settings.report_archive_url:
            await send_reports(str(archive_url), reports)
    media_type = select_media_type(get_header(request, b"accept"), DICOM_JSON, DICOM_XML)
    content = await run_in_codec_thread(stow.encode_response, instances, media_type)
    status = 200 if len(reports) == len(instances) else 202 if reports else 409
    return Response(content, status, media_type=media_type)


async def _build_reports(
    request: Request, runtime: Runtime, instances: Sequence[stow.Instance], policy: str | None
) -> None:
    """Set `report` or `error` on each of `instances` that has no error yet."""
    readable = {item: item.metadata for item in instances if item.metadata and not item.error}
    if not readable:
        return
    level = runtime.settings.dicom_reference
    inputs = [
        PredictionInput(
            instance.file, metadata.get_uid(level) if level else None, metadata.patient_identifier
        )
        for instance, metadata in readable.items()
    ]
    content_hash = await run_in_codec_thread(_compute_content_hash, inputs)
    deployment = get_deployment(request)
    guarantee = deployment.get_guarantee(deployment.resolve_policy_name(policy))
    # Archives retry without an Idempotency-Key, and would otherwise receive a second report.
    idempotency_key = (
        f"stow {content_hash} {guarantee.certificate} {guarantee.policy} {guarantee.status} {level}"
    )
    caller = await get_caller(request)
    stream = drift_states.StreamKey(deployment.name, caller.id, guarantee.certificate)
    if recovery_count := await asyncio.to_thread(_read_recovery_count, runtime, stream):
        idempotency_key += f" {recovery_count}"  # What abstained during a drift is decided again.
    decisions = await predict_inputs(request, inputs, guarantee.policy, idempotency_key)
    results = await attach_labels_to_results(runtime, decisions)
    for (instance, metadata), result in zip(readable.items(), results, strict=True):
        if isinstance(result, DemurError):
            instance.error = result
        else:
            instance.report = await run_in_codec_thread(build_report, result, metadata)


def _read_recovery_count(runtime: Runtime, stream: drift_states.StreamKey) -> int:
    with runtime.database.read() as connection:
        state = drift_states.find_state(connection, stream)
    return state.recovery_count if state else 0


def _compute_content_hash(inputs: Sequence[PredictionInput]) -> str:
    digests = (hashlib.sha256(item.image).digest() for item in inputs)
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _stream_reports(report_store: EncryptedReportStore, study: str, *uids: str) -> Response:
    names = report_store.find_report_names(study, *uids)
    if not names:
        raise NotFoundError(
            "This key has no such report. It may have expired.", code="unknown_report"
        )
    encoder = MultipartEncoder()
    body = encoder.encode_files(report_store.read_reports(study, names))
    return StreamingResponse(body, media_type=encoder.content_type)
