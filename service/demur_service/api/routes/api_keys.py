"""Routes for API keys."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from demur_service.api.dependencies import CallerDependency, IdParameter, RuntimeDependency
from demur_service.api.responses import describe_error_responses
from demur_service.api.route_options import declare_route
from demur_service.runtime import Runtime
from demur_service.schemas.api_keys import ApiKey, ApiKeyCreate, ApiKeyWithSecret
from demur_service.storage import api_keys

_ConfirmParameter = Annotated[
    bool, Query(description="Required to revoke the last active admin key.")
]

router = APIRouter(tags=["keys"])


class KeyList(BaseModel):
    keys: list[ApiKey]


@router.get("/v1/key")
@declare_route(roles={"client", "reviewer"})
async def get_own_key(caller: CallerDependency) -> ApiKey:
    """Return the caller's key, without its secret."""
    return caller


@router.get("/v1/admin/keys")
def list_keys(runtime: RuntimeDependency) -> KeyList:
    """List the keys, oldest first, without their secrets."""
    return KeyList(keys=list(api_keys.load_keys_by_secret_hash(runtime.database).values()))


@router.post("/v1/admin/keys", status_code=201, responses=describe_error_responses(400))
def create_key(
    options: ApiKeyCreate, runtime: RuntimeDependency, caller: CallerDependency
) -> ApiKeyWithSecret:
    """Create a key. Its secret is returned only in this response."""
    return api_keys.create_key(runtime.database, options, caller.id)


@router.delete("/v1/admin/keys/{id}", responses=describe_error_responses(404, 409))
async def revoke_key(
    id: IdParameter,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    confirm: _ConfirmParameter = False,
) -> ApiKey:
    """Revoke a key permanently. Its decisions remain. The last admin key needs `confirm`."""
    allow_last_admin = confirm or await asyncio.to_thread(_has_environment_admin, runtime)
    key = await asyncio.to_thread(
        api_keys.revoke_key, runtime.database, id, caller.id, allow_last_admin
    )
    await runtime.deployment_manager.wait_for_propagation()
    return key


def _has_environment_admin(runtime: Runtime) -> bool:
    """Return whether DEMUR_ADMIN_KEY is set to a secret that is not a stored, revocable key."""
    if (secret := runtime.settings.admin_key) is None:
        return False
    return api_keys.hash_secret(secret.encode()) not in api_keys.load_keys_by_secret_hash(
        runtime.database
    )
