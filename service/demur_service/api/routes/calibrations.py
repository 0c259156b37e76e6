"""Admin routes for calibration jobs."""

import asyncio
from collections.abc import Collection
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.datastructures import FormData, UploadFile

from demur_calibration.class_labels import build_class_index_map
from demur_calibration.options import CalibrationOptions
from demur_calibration.tables.column_mapping import ColumnMapping
from demur_core.errors import BadInput
from demur_service.api.dependencies import (
    IDEMPOTENCY_PARAMETER,
    CallerDependency,
    DeploymentName,
    IdParameter,
    RuntimeDependency,
    derive_job_id,
    validate_short_text,
)
from demur_service.api.forms import BINARY_SCHEMA, FormFields, get_spooled_path, read_form
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.jobs.specs import CalibrationTask
from demur_service.limits import MAX_UPLOAD_BYTES
from demur_service.schemas.jobs import CalibrationJob
from demur_service.storage.jobs import JobRecord

router = APIRouter(tags=["calibrations"])

OPTION_SCHEMAS: dict[str, Any] = (
    CalibrationOptions.model_json_schema()["properties"]
    | ColumnMapping.model_json_schema()["properties"]
)
LABELS_SCHEMA = {
    "type": "string",
    "description": "The table's class names, as `NEGATIVE,POSITIVE`, if it names no model. "
    "Default: those of the deployment's model.",
}
_INPUT_SCHEMAS = {
    "scores": {**BINARY_SCHEMA, "description": "A score table. Send this or `images`."},
    "images": {
        **BINARY_SCHEMA,
        "description": "A zip: a directory for each label, or a `path,label` table.",
    },
    "labels": LABELS_SCHEMA,
    "model": {"type": "string", "description": "A fingerprint. Default: the deployment's model."},
    "charts": {"type": "boolean", "description": "Render the charts of the certificate's report."},
}
_FORM_CONTENT = {"schema": {"type": "object", "properties": _INPUT_SCHEMAS | OPTION_SCHEMAS}}
_OPENAPI_EXTRA = {
    "parameters": [IDEMPOTENCY_PARAMETER],
    "requestBody": {"required": True, "content": {"multipart/form-data": _FORM_CONTENT}},
}


class CalibrationJobList(BaseModel):
    calibrations: list[CalibrationJob]


@router.post(
    "/v1/admin/calibrations",
    status_code=202,
    responses=describe_error_responses(404, 415, 507),
    openapi_extra=_OPENAPI_EXTRA,
)
@declare_route(body="upload", max_body_bytes=MAX_UPLOAD_BYTES)
async def start_calibration(
    request: Request,
    response: Response,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentName,
) -> CalibrationJob:
    """Queue a calibration. Its certificate is registered, but not served until activated.

    State the unit of independence with `unit=image`, `group_by` or a `patient` column. Otherwise
    the job fails with `unit_required`, unless the table has only the standard score columns.
    """
    job_id = derive_job_id(request, caller, CalibrationTask.kind)
    async with read_form(request, max_files=2, fields=build_form_fields(_INPUT_SCHEMAS)) as form:
        source, (options, columns) = _get_source_field(form), parse_options(form)
        if source == "images" and columns.column_keys:
            raise BadInput("The column fields describe `scores`, not `images`.", code="bad_form")
        model = validate_short_text(form.get("model"), "model")
        if model:
            await asyncio.to_thread(runtime.registry.check_model_exists, model)
        charts = form.get("charts") or "false"
        if charts not in ("true", "false"):
            raise BadInput("`charts` must be `true` or `false`.", code="bad_form")
        task = CalibrationTask(
            deployment=deployment,
            options=options,
            source=source,
            model=model,
            charts=charts == "true",
            labels=parse_labels(form),
            columns=columns,
        )
        await runtime.job_scheduler.submit_job(
            job_id, caller.id, task, get_spooled_path(form, source)
        )
    response.headers["Location"] = f"/v1/admin/calibrations/{job_id}"
    return await asyncio.to_thread(get_calibration, job_id, runtime)


@router.get("/v1/admin/calibrations")
def list_calibrations(runtime: RuntimeDependency) -> CalibrationJobList:
    """The latest 200 jobs, newest first."""
    records = runtime.jobs.list_jobs(CalibrationTask.kind)
    return CalibrationJobList(calibrations=[_build_response(record) for record in records])


@router.get("/v1/admin/calibrations/{id}", responses=describe_error_responses(404))
def get_calibration(id: IdParameter, runtime: RuntimeDependency) -> CalibrationJob:
    """A job's status and progress, and finally its certificate or its error."""
    return _build_response(runtime.jobs.get_job(CalibrationTask.kind, id))


def _build_response(record: JobRecord) -> CalibrationJob:
    return CalibrationJob(**dict(record.state), certificate=record.certificate_id)


def _get_source_field(form: FormData) -> Literal["scores", "images"]:
    if len(form.getlist("scores")) + len(form.getlist("images")) != 1:
        raise BadInput("Send one file: `scores` (a table) or `images` (a zip).", code="bad_form")
    return "scores" if "scores" in form else "images"


def build_form_fields(input_fields: Collection[str]) -> FormFields:
    """Return the fields of a form with `input_fields` and the options, in either spelling."""
    spellings = {field: name for name in OPTION_SCHEMAS for field in (name, name.replace("_", "-"))}
    repeatable = {field for field, name in spellings.items() if _is_repeatable(name)}
    return FormFields({*input_fields, *spellings} - repeatable, repeatable)


def parse_options(form: FormData) -> tuple[CalibrationOptions, ColumnMapping]:
    """Read the options of `demur calibrate` from a form. An empty field counts as absent."""
    options: dict[str, Any] = {}
    for name in OPTION_SCHEMAS:
        values = _get_values(form, name)
        if len(values) > 1 and not _is_repeatable(name):
            raise BadInput(f"`{name}` is given more than once.", code="bad_form")
        if values:
            options[name] = values if _is_repeatable(name) else values[0]
    columns = ColumnMapping.pop_from_options(options)
    return CalibrationOptions.from_options(**options), columns


def parse_labels(form: FormData) -> tuple[str, str] | None:
    """Read the field `labels`. Raises BadInput unless it is empty or holds two different names."""
    text = validate_short_text(form.get("labels"), "labels")
    if not text:
        return None
    labels = [label.strip() for label in text.split(",") if label.strip()]
    build_class_index_map(labels)
    return labels[0], labels[1]


def _is_repeatable(name: str) -> bool:
    return bool(OPTION_SCHEMAS[name].get("type") == "array")


def _get_values(form: FormData, name: str) -> list[UploadFile | str]:
    """Return the field's non-empty values, under either spelling: `group_by` or `group-by`."""
    return [
        value
        for field, value in form.multi_items()
        if field.replace("-", "_") == name and value != ""
    ]
