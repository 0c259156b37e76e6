"""Routes for predictions, past decisions and image previews."""

import asyncio
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import FormData, QueryParams

from demur_calibration.decision import Decision
from demur_core.errors import BadInput, DemurError, NotFoundError
from demur_core.extras import require_extra
from demur_scoring.images.decode import decode_image
from demur_scoring.images.image import MAX_IMAGE_BYTES
from demur_service.api.dependencies import (
    DEPLOYMENT_PARAMETER,
    IDEMPOTENCY_PARAMETER,
    CallerDependency,
    IdParameter,
    RuntimeDependency,
    get_header,
    get_runtime,
    validate_short_text,
)
from demur_service.api.forms import BINARY_SCHEMA, FormFields, get_uploads, is_form, read_form
from demur_service.api.prediction import attach_labels, attach_labels_to_results, predict_inputs
from demur_service.api.problems import build_problem
from demur_service.api.responses import build_json_response, describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.concurrency import run_in_codec_thread, run_in_codec_thread_if
from demur_service.limits import (
    FORM_OVERHEAD_BYTES,
    MAX_BATCH_BYTES,
    MAX_BATCH_IMAGES,
    MAX_TEXT_CHARACTERS,
)
from demur_service.protocols.content_negotiation import DICOM, FHIR, JSON, select_media_type
from demur_service.protocols.dicom.instance_metadata import is_dicom, read_instance_metadata
from demur_service.protocols.dicom.report import build_report
from demur_service.protocols.fhir import build_bundle, build_observation
from demur_service.runtime import Runtime
from demur_service.schemas.api_keys import ApiKey
from demur_service.schemas.decisions import (
    DECISION_KIND,
    BatchResults,
    DecisionAuditRecord,
    PredictionInput,
)
from demur_service.storage import audit_log

PREDICT_PATH = "/v1/predict"

_NO_QUERY = QueryParams()
_TEXT_SCHEMA = {"type": "string", "maxLength": MAX_TEXT_CHARACTERS}
_PARAMETER_DESCRIPTIONS = {
    "policy": "A policy of the active certificate. Default: `default`, or its only one.",
    "reference": "Your own id for the image. It is stored as plain text: include no patient data.",
    "group": "The image's patient or slide. Only a keyed hash of it is stored.",
}
_FORM_FIELDS = ("file", *_PARAMETER_DESCRIPTIONS)
_PREVIEW_SIZE_PX = 320
_PREVIEW_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": BINARY_SCHEMA}},
}

router = APIRouter(tags=["decisions"])


def _describe_request(is_batch: bool) -> dict[str, Any]:
    def describe_field(name: str) -> dict[str, Any]:
        schema = BINARY_SCHEMA if name == "file" else _TEXT_SCHEMA
        return {"type": "array", "items": schema} if is_batch and name != "policy" else schema

    parameters = [
        {"name": name, "in": "query", "description": description, "schema": describe_field(name)}
        for name, description in _PARAMETER_DESCRIPTIONS.items()
    ]
    fields = {name: describe_field(name) for name in _FORM_FIELDS}
    form = {"type": "object", "required": ["file"], "properties": fields}
    raw_content = {} if is_batch else {"application/octet-stream": {"schema": BINARY_SCHEMA}}
    content = {**raw_content, "multipart/form-data": {"schema": form}}
    body = {"required": True, "content": content}
    return {
        "parameters": [*parameters, DEPLOYMENT_PARAMETER, IDEMPOTENCY_PARAMETER],
        "requestBody": body,
    }


def _describe_media_types(*media_types: str) -> dict[int | str, dict[str, Any]]:
    return {200: {"content": {media_type: {} for media_type in media_types}}}


@router.post(
    PREDICT_PATH,
    response_model=Decision,
    responses=_describe_media_types(FHIR, DICOM) | describe_error_responses(404, 415, 501),
    openapi_extra=_describe_request(is_batch=False),
)
@declare_route(roles={"client"}, body="image", max_body_bytes=MAX_IMAGE_BYTES + FORM_OVERHEAD_BYTES)
async def predict(request: Request) -> Response:
    """Decide on one image, sent as the body or as the form field `file`.

    `Accept` may request a FHIR Observation or, for a DICOM image, a DICOM Structured Report.
    """
    if is_form(request):
        [item], policy = await _read_form(request, max_files=1)
    else:
        query = request.query_params if request.scope["query_string"] else _NO_QUERY
        reference, group = (
            validate_short_text(query.get(name), name) for name in ("reference", "group")
        )
        item, policy = PredictionInput(await request.body(), reference, group), query.get("policy")
    media_type = select_media_type(get_header(request, b"accept"), JSON, FHIR, DICOM)
    if media_type == DICOM:
        require_extra("dicom")
        # First, so that no decision is recorded for a file that cannot have a report.
        metadata = await run_in_codec_thread(read_instance_metadata, item.image)
    [result] = await predict_inputs(request, [item], policy)
    if isinstance(result, DemurError):
        raise result
    if media_type == JSON:
        return build_json_response(result)
    labelled_result = await attach_labels(await get_runtime(request), result)
    if media_type == FHIR:
        resource = await run_in_codec_thread_if(
            is_dicom(item.image), build_observation, labelled_result, item.image
        )
        return JSONResponse(resource, media_type=FHIR)
    return Response(
        (await run_in_codec_thread(build_report, labelled_result, metadata)).file, media_type=DICOM
    )


@router.post(
    "/v1/predict/batch",
    response_model=BatchResults,
    responses=_describe_media_types(FHIR) | describe_error_responses(404, 415),
    openapi_extra=_describe_request(is_batch=True),
)
@declare_route(roles={"client"}, body="batch", max_body_bytes=MAX_BATCH_BYTES)
async def predict_batch(request: Request, runtime: RuntimeDependency) -> Response:
    """Decide on many `file` fields. Send `reference` and `group` once for all, or once for each."""
    inputs, policy = await _read_form(request, MAX_BATCH_IMAGES)
    results = await predict_inputs(request, inputs, policy)
    if _accepts_fhir(request):
        labelled_results, images = (
            await attach_labels_to_results(runtime, results),
            [item.image for item in inputs],
        )
        return JSONResponse(
            await run_in_codec_thread(build_bundle, labelled_results, images), media_type=FHIR
        )
    documents = [
        build_problem(result) if isinstance(result, DemurError) else result for result in results
    ]
    return build_json_response(BatchResults(results=documents))


@router.get(
    "/v1/decisions/{id}",
    response_model=Decision,
    responses=_describe_media_types(FHIR) | describe_error_responses(404),
)
@declare_route(roles={"client"})
async def get_decision(
    id: IdParameter, request: Request, runtime: RuntimeDependency, caller: CallerDependency
) -> Response:
    """Return a past decision, unchanged. A client key sees only its own."""
    decision = await asyncio.to_thread(_find_decision, runtime, id, caller)
    if _accepts_fhir(request):
        return JSONResponse(
            build_observation(await attach_labels(runtime, decision)), media_type=FHIR
        )
    return build_json_response(decision)


def _find_decision(runtime: Runtime, decision_id: str, caller: ApiKey) -> Decision:
    record = audit_log.find_record(runtime.database, decision_id)
    is_visible = record and (caller.role == "admin" or record.actor == caller.id)
    if record and is_visible and record.kind == DECISION_KIND:
        return DecisionAuditRecord.model_validate_json(record.body).response
    raise NotFoundError("This key has no decision with this id.", code="unknown_decision")


def _accepts_fhir(request: Request) -> bool:
    return select_media_type(get_header(request, b"accept"), JSON, FHIR) == FHIR


async def _read_form(request: Request, max_files: int) -> tuple[list[PredictionInput], str | None]:
    fields = FormFields(repeatable=_FORM_FIELDS)  # Their counts are checked below.
    async with read_form(request, max_files, in_memory=True, fields=fields) as form:
        images = [upload.file.read() for upload in get_uploads(form, "file")]
    references = _get_value_per_image(request, form, "reference", len(images))
    groups = _get_value_per_image(request, form, "group", len(images))
    [policy] = _get_value_per_image(request, form, "policy", 1)
    if "policy" in form or "policy" in request.query_params:
        policy = policy or ""  # An empty policy is an error, and not the default.
    return list(map(PredictionInput, images, references, groups, strict=True)), policy


def _get_value_per_image(
    request: Request, form: FormData, name: str, image_count: int
) -> list[str | None]:
    form_values, query_values = form.getlist(name), request.query_params.getlist(name)
    if form_values and query_values:
        raise BadInput(f"`{name}` is given both in the query and in the form.", code="bad_form")
    values = form_values or query_values or [""]
    if len(values) not in (1, image_count):
        hint = "once, or once for each file" if image_count > 1 else "once"
        raise BadInput(f"`{name}` is given {len(values)} times; give it {hint}.", code="bad_form")
    return [validate_short_text(value, name) for value in values] * (image_count // len(values))


@router.post(
    "/v1/previews",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}, **describe_error_responses(415)},
    openapi_extra={"requestBody": _PREVIEW_BODY},
)
@declare_route(roles={"client"}, body="image", max_body_bytes=MAX_IMAGE_BYTES)
async def preview_image(request: Request, runtime: RuntimeDependency) -> Response:
    """Return the decoded image as a PNG of at most 320 px a side. Nothing is stored."""
    thumbnail = await runtime.scoring_queue.process_image(_encode_thumbnail, await request.body())
    return Response(thumbnail, media_type="image/png")


def _encode_thumbnail(content: bytes) -> bytes:
    image, file = decode_image(content).to_display_image(), io.BytesIO()
    image.thumbnail((_PREVIEW_SIZE_PX, _PREVIEW_SIZE_PX))
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
