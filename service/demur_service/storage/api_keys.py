"""API key rows. Only the SHA-256 of each secret is stored."""

import hashlib
import secrets
from datetime import UTC, datetime

import sqlalchemy as sa

from demur_core.errors import AuthenticationError, BadInput, ConflictError, NotFoundError
from demur_service.schemas.api_keys import LAST_ADMIN_KEY, ApiKey, ApiKeyCreate, ApiKeyWithSecret
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.schema import format_timestamp, keys

SECRET_PREFIX = "demur_"


def hash_secret(secret: bytes) -> str:
    """Return the hex SHA-256 of `secret`. With 256 random bits, it needs no slow hash."""
    return hashlib.sha256(secret).hexdigest()


def create_key(database: Database, request: ApiKeyCreate, actor: str) -> ApiKeyWithSecret:
    """Create a key on behalf of `actor`, and return it with its secret.

    Raises:
        BadInput: `request.expires_at` is in the past.
        AuthenticationError: `actor` is a key that is no longer active.
    """
    if request.expires_at and request.expires_at <= datetime.now(UTC):
        raise BadInput("`expires_at` is in the past, so the key would have expired already.")
    with database.write(increment_revision=True) as connection:
        check_actor_is_active(connection, actor)
        return _insert_key(connection, request, actor)


def create_first_admin_key(database: Database, actor: str) -> ApiKeyWithSecret | None:
    """Create an admin key. Return None if one exists, even a revoked one."""
    with database.write(increment_revision=True) as connection:
        if connection.scalar(sa.select(sa.exists().where(keys.c.role == "admin"))):
            return None
        return _insert_key(connection, ApiKeyCreate(name="first admin", role="admin"), actor)


def revoke_key(
    database: Database, key_id: str, actor: str, allow_last_admin: bool = False
) -> ApiKey:
    """Revoke a key permanently. Revoking it again changes nothing.

    Raises:
        NotFoundError: `key_id` is unknown.
        ConflictError: It is the last active admin key, and `allow_last_admin` is not set.
    """
    with database.write(increment_revision=True) as connection:
        if not allow_last_admin and _list_active_admin_ids(connection) == [key_id]:
            detail = (
                "This is the last active admin key. Without one, only `demur keys create` on the "
                "service's machine restores admin access."
            )
            raise ConflictError(detail, code=LAST_ADMIN_KEY)
        revocation = keys.update().where(keys.c.id == key_id, keys.c.revoked_at.is_(None))
        if connection.execute(revocation.values(revoked_at=format_timestamp())).rowcount:
            record_event(connection, "key.revoked", actor, key=key_id)
        if (key := _find_key(connection, key_id)) is None:
            raise NotFoundError("There is no key with this id.", code="unknown_key")
        return key


def bind_key(database: Database, key_id: str, deployment: str, actor: str) -> None:
    """Restrict an existing client key to `deployment`. Raises NotFoundError if there is none."""
    with database.write(increment_revision=True) as connection:
        check_actor_is_active(connection, actor)
        statement = keys.update().where(keys.c.id == key_id, keys.c.role == "client")
        if not connection.execute(statement.values(deployment=deployment)).rowcount:
            raise NotFoundError("There is no client key with this id.", code="unknown_key")
        record_event(connection, "key.bound", actor, key=key_id, deployment=deployment)


def check_actor_is_active(connection: sa.Connection, actor: str) -> None:
    """Raise AuthenticationError if `actor` is a key that is now revoked or expired.

    Call it in the write transaction of the action, which no revocation can overlap. Actors that
    are not stored keys, such as commands, pass.
    """
    key = _find_key(connection, actor)
    if key and (status := key.status) != "active":
        raise AuthenticationError(f"This key is {status}.", code=f"key_{status}")


def load_keys_by_secret_hash(database: Database) -> dict[str, ApiKey]:
    """Return all keys, including revoked ones, oldest first."""
    with database.read() as connection:
        rows = connection.execute(keys.select().order_by(keys.c.number))
        return {row.secret_hash: ApiKey.model_validate(row._asdict()) for row in rows}


def _find_key(connection: sa.Connection, key_id: str) -> ApiKey | None:
    row = connection.execute(keys.select().where(keys.c.id == key_id)).first()
    return ApiKey.model_validate(row._asdict()) if row else None


def _list_active_admin_ids(connection: sa.Connection) -> list[str]:
    rows = connection.execute(keys.select().where(keys.c.role == "admin"))
    return [row.id for row in rows if ApiKey.model_validate(row._asdict()).status == "active"]


def _insert_key(connection: sa.Connection, request: ApiKeyCreate, actor: str) -> ApiKeyWithSecret:
    secret = SECRET_PREFIX + secrets.token_urlsafe(32)
    row = {
        **request.model_dump(),
        "id": secrets.token_hex(6),
        "number": connection.execute(sa.select(sa.func.count()).select_from(keys)).scalar_one() + 1,
        "created_at": format_timestamp(),
        "expires_at": format_timestamp(request.expires_at) if request.expires_at else None,
    }
    connection.execute(keys.insert(), {**row, "secret_hash": hash_secret(secret.encode())})
    record_event(connection, "key.created", actor, key=row["id"], **request.model_dump(mode="json"))
    return ApiKeyWithSecret.model_validate({**row, "key": secret})
