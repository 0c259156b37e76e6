"""Admin routes for models."""

import asyncio
from typing import IO

from fastapi import APIRouter, Request
from pydantic import BaseModel

from demur_scoring.model.artifact import Model
from demur_service.api.dependencies import CallerDependency, RuntimeDependency
from demur_service.api.forms import BINARY_SCHEMA, FormFields, get_uploads, read_form
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.files.archives import extract_zip
from demur_service.files.temporary import create_locked_directory
from demur_service.limits import MAX_MODEL_BYTES
from demur_service.runtime import Runtime
from demur_service.schemas.registry import StoredModel

router = APIRouter(tags=["models"])

_MAX_MODEL_FILES = 10_000
# A registration compiles its model, which takes as much memory as serving it.
_registration_lock = asyncio.Lock()

_FORM_SCHEMA = {"type": "object", "required": ["model"], "properties": {"model": BINARY_SCHEMA}}
_REQUEST_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}


class ModelList(BaseModel):
    models: list[StoredModel]


@router.get("/v1/admin/models")
def list_models(runtime: RuntimeDependency) -> ModelList:
    """List all registered models, newest first."""
    return ModelList(models=runtime.registry.list_models())


@router.post(
    "/v1/admin/models",
    status_code=201,
    responses=describe_error_responses(415, 507),
    openapi_extra={"requestBody": _REQUEST_BODY},
)
@declare_route(body="upload", max_body_bytes=MAX_MODEL_BYTES)
async def register_model(
    request: Request, runtime: RuntimeDependency, caller: CallerDependency
) -> StoredModel:
    """Register a zip of a model directory. Activate one of its certificates to serve it."""
    async with read_form(request, max_files=1, fields=FormFields(single=["model"])) as form:
        [upload] = get_uploads(form, "model")
        async with _registration_lock:
            return await asyncio.to_thread(_register_archive, runtime, upload.file, caller.id)


def _register_archive(runtime: Runtime, archive: IO[bytes], actor: str) -> StoredModel:
    with create_locked_directory(runtime.settings.upload_directory) as directory:
        root = extract_zip(archive, directory / "model", MAX_MODEL_BYTES, _MAX_MODEL_FILES)
        model = Model.load(root)
        size_bytes = len(model.graph) + sum(array.nbytes for array in model.weights.values())
        runtime.database.check_disk_reserve(size_bytes)
        runtime.load_scorer(model)  # Checks the reference logits.
        runtime.registry.add_model(model, actor)
    return next(
        stored
        for stored in runtime.registry.list_models()
        if stored.fingerprint == model.fingerprint
    )
