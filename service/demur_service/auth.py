"""Authentication by API key."""

import asyncio
import math
import time
from datetime import UTC, datetime

from demur_core.errors import AuthenticationError
from demur_service.schemas.api_keys import ApiKey
from demur_service.storage import api_keys
from demur_service.storage.database import Database

ENVIRONMENT_KEY_ID = "environment"
_MIN_RELOAD_INTERVAL_S = 0.05


class ApiKeyAuthenticator:
    """Authenticates against a cache of the keys, so that a known key needs no database read.

    Args:
        database: Holds the hashes of the keys.
        admin_secret: The value of DEMUR_ADMIN_KEY, if it is set.
    """

    def __init__(self, database: Database, admin_secret: str | None) -> None:
        self._database = database
        self._key_by_secret_hash: dict[str, ApiKey] = {}
        self._loaded_at = self._attempted_at = -math.inf
        self._reload_lock = asyncio.Lock()
        # Never stored, so that it stops working once the variable is changed.
        self._environment_keys = {}
        if admin_secret:
            self._environment_keys[api_keys.hash_secret(admin_secret.encode())] = ApiKey(
                id=ENVIRONMENT_KEY_ID,
                name="DEMUR_ADMIN_KEY",
                role="admin",
                number=0,
                created_at=datetime.now(UTC),
            )

    async def reload_keys(self) -> None:
        """Refresh the cache. Callers share a read, so invalid keys cannot flood the database."""
        requested_at = time.monotonic()
        async with self._reload_lock:
            if self._loaded_at < requested_at:
                await asyncio.sleep(
                    max(0, self._attempted_at + _MIN_RELOAD_INTERVAL_S - time.monotonic())
                )
                self._attempted_at = time.monotonic()
                stored_keys = await asyncio.to_thread(
                    api_keys.load_keys_by_secret_hash, self._database
                )
                self._key_by_secret_hash = self._environment_keys | stored_keys
                self._loaded_at = self._attempted_at

    async def authenticate(self, authorization: bytes) -> ApiKey:
        """Return the key that the `Authorization` header value presents.

        Raises:
            AuthenticationError: The key is missing, unknown, expired or revoked.
        """
        scheme, _, secret = authorization.partition(b" ")
        if scheme.lower() != b"bearer" or not (secret := secret.strip()):
            raise AuthenticationError(
                "Send a key, as `Authorization: Bearer KEY`.", code="key_missing"
            )
        secret_hash = api_keys.hash_secret(secret)
        if secret_hash not in self._key_by_secret_hash and secret.startswith(
            api_keys.SECRET_PREFIX.encode()
        ):
            await self.reload_keys()  # Another worker or replica may just have created it.
        key = self._key_by_secret_hash.get(secret_hash)
        if key is None:
            raise AuthenticationError("This key is not known.", code="key_unknown")
        if (status := key.status) != "active":
            raise AuthenticationError(f"This key is {status}.", code=f"key_{status}")
        return key
