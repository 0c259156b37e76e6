"""The attempt log in the database: the δ that the service's calibrations have spent."""

from collections.abc import Sequence

import sqlalchemy as sa

from demur_calibration.attempt_log import Attempt
from demur_calibration.fingerprints import Fingerprints, decode_fingerprints, encode_fingerprints
from demur_service.storage import schema
from demur_service.storage.database import Database
from demur_service.storage.model_registry import iter_certificates, load_certificate


class DatabaseAttemptLog:
    """A `demur_calibration.attempt_log.AttemptLog` that all replicas share.

    The policies of imported certificates count as attempts too.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        # Of imported certificates that hold image fingerprints.
        self._certificate_ids_by_data_hash: dict[str, str] = {}

    def record(
        self, attempts: Sequence[Attempt], fingerprints: Fingerprints | None = None
    ) -> list[Attempt]:
        """Store new `attempts` and their data's `fingerprints`, and return all known attempts."""
        table = schema.attempts
        with self._database.write() as connection:
            if fingerprints is not None:
                _store_fingerprints(connection, attempts[0].hash, fingerprints)
            rows = connection.execute(
                sa.select(table.c.key, table.c.document).order_by(table.c.number)
            )
            attempts_by_key = {key: Attempt.model_validate_json(document) for key, document in rows}
            for attempt in attempts:
                if attempt.key not in attempts_by_key:
                    attempts_by_key[attempt.key] = attempt
                    row = {"key": attempt.key, "document": attempt.model_dump_json()}
                    connection.execute(table.insert(), {**row, "number": len(attempts_by_key)})
        return [*self._load_imported_attempts(), *attempts_by_key.values()]

    def load_fingerprints(self, data_hash: str) -> Fingerprints | None:
        """Return the image fingerprints of the data with `data_hash`, or None if unknown."""
        columns = schema.image_fingerprints.c
        query = sa.select(columns.content).where(columns.data_hash == data_hash)
        with self._database.read() as connection:
            if (content := connection.scalar(query)) is not None:
                return decode_fingerprints(content)
        if certificate_id := self._certificate_ids_by_data_hash.get(data_hash):
            fingerprints = load_certificate(self._database, certificate_id).data.image_fingerprints
            return fingerprints.to_array() if fingerprints else None
        return None

    def _load_imported_attempts(self) -> list[Attempt]:
        attempts: list[Attempt] = []
        for certificate in iter_certificates(self._database, imported_only=True):
            data = certificate.data
            if data.image_fingerprints:
                self._certificate_ids_by_data_hash.setdefault(data.hash, certificate.id)
            for name, policy in certificate.policies.items():
                key = f"{certificate.id}:{name}"
                attempt = Attempt.from_data(key, certificate.delta, data)
                if policy.provisional:
                    update = {"site_probability": policy.provisional.site_probability}
                    attempt = attempt.model_copy(update=update)
                attempts.append(attempt)
        return attempts


def _store_fingerprints(
    connection: sa.Connection, data_hash: str, fingerprints: Fingerprints
) -> None:
    table = schema.image_fingerprints
    if not connection.scalar(sa.select(sa.exists().where(table.c.data_hash == data_hash))):
        row = {"data_hash": data_hash, "content": encode_fingerprints(fingerprints)}
        connection.execute(table.insert(), row)
