"""The model registry: the models and certificates that all replicas share."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

from demur_calibration.certificate import Certificate
from demur_core.errors import BadInput, CheckFailed, ModelError, NotFoundError
from demur_scoring.model import artifact as model_files
from demur_scoring.model.artifact import Model
from demur_scoring.model.weights import LARGE_WEIGHTS_BYTES
from demur_service.files.archives import extract_zip
from demur_service.files.disk_reserve import check_disk_reserve
from demur_service.files.temporary import create_locked_directory, remove_abandoned_directories
from demur_service.schemas.registry import StoredModel
from demur_service.storage.api_keys import check_actor_is_active
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.deployments import DeploymentStore
from demur_service.storage.model_archives import open_archive, upload_archive
from demur_service.storage.schema import (
    certificates,
    format_timestamp,
    jobs,
    models,
    state,
)

# Not the whole directory: a score table beside a model may name patients.
_MODEL_FILES = (
    model_files.CONFIG_FILE,
    model_files.WEIGHTS_FILE,
    model_files.GRAPH_FILE,
    model_files.TRAINING_HASHES_FILE,
)


@dataclass(frozen=True)
class StoredCertificate:
    """An entry in the list of certificates.

    Attributes:
        created_at: When it was registered.
        certificate: A copy without `data.image_fingerprints`, which can take megabytes. Its `id`
            is that of the complete certificate; use `Registry.get_certificate` to export one.
    """

    created_at: datetime
    certificate: Certificate


class Registry:
    """Append-only, so that every past decision can be traced to its model and certificate.

    Attributes:
        deployments: Which model and certificate each deployment serves.
    """

    def __init__(self, database: Database, home: Path) -> None:
        self.deployments = DeploymentStore(database)
        self._database = database
        self._cache_directory = home / "models"
        self._listed_certificates: dict[str, StoredCertificate] = {}

    def add_model(self, model: Model, actor: str) -> None:
        """Register a model, or replace a stored copy of it that is damaged.

        It is stored in many short transactions, and appears in the last one.

        Raises:
            DiskFullError: A large model would use the disk reserve.
            ModelError: Its weights were changed after it was loaded.
        """
        has_this_id = models.c.fingerprint == model.fingerprint
        is_registered = sa.select(sa.exists().where(has_this_id))
        with self._database.read() as connection:
            check_actor_is_active(connection, actor)
            was_registered = connection.scalar(is_registered)
        if was_registered and not self._is_model_damaged(model.fingerprint):
            return
        paths = filter(Path.exists, (model.directory / name for name in _MODEL_FILES))
        with (
            upload_archive(self._database, paths, respect_disk_reserve=model.is_large) as upload,
            self._database.write() as connection,
        ):
            check_actor_is_active(connection, actor)
            if model.mapping:
                model.mapping.check_unchanged()
            if was_registered:
                event = "model.repaired"
                connection.execute(
                    models.update().where(has_this_id), {"archive": upload.first_part}
                )
            elif connection.scalar(is_registered):  # By a concurrent request.
                return
            else:
                event = "model.registered"
                row = {
                    "fingerprint": model.fingerprint,
                    "created_at": format_timestamp(),
                    "negative_label": model.labels[0],
                    "positive_label": model.labels[1],
                    "archive": upload.first_part,
                }
                connection.execute(models.insert(), row)
            upload.publish(connection, model.fingerprint)
            record_event(connection, event, actor, model=model.fingerprint)

    def _is_model_damaged(self, fingerprint: str) -> bool:
        try:
            verify_stored_model(self._database, fingerprint, self._cache_directory)
        except CheckFailed:
            return True
        return False

    def list_models(self) -> list[StoredModel]:
        """Return all registered models, newest first."""
        columns = (column for column in models.c if column is not models.c.archive)
        with self._database.read() as connection:
            rows = connection.execute(sa.select(*columns).order_by(models.c.created_at.desc()))
            return [
                StoredModel(
                    fingerprint=fingerprint, created_at=created_at, labels=(negative, positive)
                )
                for fingerprint, created_at, negative, positive in rows
            ]

    def get_labels(self, fingerprint: str) -> tuple[str, str]:
        """Return the negative and the positive label of a registered model."""
        return next(
            model.labels for model in self.list_models() if model.fingerprint == fingerprint
        )

    def check_model_exists(self, fingerprint: str) -> None:
        """Raise NotFoundError unless a model with `fingerprint` is registered."""
        if all(model.fingerprint != fingerprint for model in self.list_models()):
            raise NotFoundError(
                "No model with this fingerprint is registered.", code="unknown_model"
            )

    def load_model(self, fingerprint: str) -> Model:
        """Load a model from this machine's cache, which is filled from the database as needed.

        Raises:
            NotFoundError: No model with `fingerprint` is registered.
            BadInput: The stored copy is damaged.
            DiskFullError: The copy of a large model would use the disk reserve.
        """
        self.check_model_exists(fingerprint)
        directory = self._cache_directory / fingerprint
        with contextlib.suppress(ModelError):
            return _load_verified_model(directory, fingerprint)
        directory.mkdir(parents=True, exist_ok=True)
        with (self._cache_directory / f"{fingerprint}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # One process copies it, and the others wait.
            with contextlib.suppress(ModelError):
                return _load_verified_model(directory, fingerprint)
            with _extract_model(self._database, fingerprint, self._cache_directory) as root:
                # Each file appears atomically, and the config last.
                for file in sorted(root.iterdir(), key=lambda f: f.name == model_files.CONFIG_FILE):
                    file.replace(directory / file.name)
        return _load_verified_model(directory, fingerprint)

    def add_certificate(self, certificate: Certificate, actor: str) -> None:
        """Register a certificate, or replace a stored copy of it that is damaged."""
        with self._database.write() as connection:
            check_actor_is_active(connection, actor)
            insert_certificate(connection, certificate, actor)

    def list_certificates(self) -> list[StoredCertificate]:
        """Return all certificates, newest first. Each is read only once, as none ever changes."""
        columns = (certificates.c.id, certificates.c.created_at)
        with self._database.read() as connection:
            rows = connection.execute(sa.select(*columns).order_by(columns[1].desc())).all()
        for certificate_id, created_at in rows:
            if certificate_id not in self._listed_certificates:
                certificate = self.get_certificate(certificate_id)
                data = certificate.data.model_copy(update={"image_fingerprints": None})
                self._listed_certificates[certificate_id] = StoredCertificate(
                    datetime.fromisoformat(created_at),
                    certificate.model_copy(update={"data": data}),
                )
        return [self._listed_certificates[certificate_id] for certificate_id, _ in rows]

    def get_certificate(self, certificate_id: str) -> Certificate:
        """Return a complete certificate. Raises NotFoundError for an unknown `certificate_id`."""
        return load_certificate(self._database, certificate_id)

    def get_revision(self) -> int:
        """Return a counter of changes to keys, deployments and their monitoring."""
        with self._database.read() as connection:
            return int(connection.execute(sa.select(state.c.revision)).scalar_one())


def make_unknown_certificate_error() -> NotFoundError:
    """Return the error for an id that is not registered, or that the caller may not see."""
    detail = "There is no certificate with this id. A full id has 64 characters."
    return NotFoundError(detail, code="unknown_certificate")


def load_certificate(database: Database, certificate_id: str) -> Certificate:
    """Return a complete certificate. Raises NotFoundError for an unknown `certificate_id`."""
    query = sa.select(certificates.c.document).where(certificates.c.id == certificate_id)
    with database.read() as connection:
        document = connection.scalar(query)
    if document is None:
        raise make_unknown_certificate_error()
    return Certificate.parse(document)


def iter_certificates(database: Database, imported_only: bool = False) -> Iterator[Certificate]:
    """Yield the complete certificates, loading one at a time.

    Args:
        database: The service's database.
        imported_only: Skip the certificates that a job of this service issued.
    """
    query = sa.select(certificates.c.id).order_by(certificates.c.created_at)
    if imported_only:
        query = query.where(~sa.exists().where(jobs.c.certificate == certificates.c.id))
    with database.read() as connection:
        certificate_ids = connection.scalars(query).all()
    for certificate_id in certificate_ids:
        yield load_certificate(database, certificate_id)


def insert_certificate(connection: sa.Connection, certificate: Certificate, actor: str) -> None:
    """Register a certificate, or replace a stored copy of it that is damaged."""
    has_this_id = certificates.c.id == certificate.id
    document = connection.scalar(sa.select(certificates.c.document).where(has_this_id))
    if document is None:
        row = {
            "id": certificate.id,
            "created_at": format_timestamp(),
            "document": certificate.to_json(),
        }
        connection.execute(certificates.insert(), row)
        record_event(connection, "certificate.registered", actor, certificate=certificate.id)
        return
    try:
        verify_stored_certificate(certificate.id, document)
    except CheckFailed:
        connection.execute(
            certificates.update().where(has_this_id), {"document": certificate.to_json()}
        )
        record_event(connection, "certificate.repaired", actor, certificate=certificate.id)


def verify_stored_model(database: Database, fingerprint: str, temporary_parent: Path) -> None:
    """Raise CheckFailed unless the stored archive holds the model with this fingerprint."""
    try:
        with _extract_model(database, fingerprint, temporary_parent) as root:
            _load_verified_model(root, fingerprint)
    except BadInput as error:
        raise CheckFailed(
            f"the stored model {fingerprint[:12]} is damaged; registering it again repairs it"
        ) from error


def verify_stored_certificate(certificate_id: str, document: str) -> None:
    """Raise CheckFailed unless `document` is the certificate with this id."""
    with contextlib.suppress(BadInput, CheckFailed):
        if Certificate.parse(document).id == certificate_id:
            return
    raise CheckFailed(
        f"the stored certificate {certificate_id[:12]} is damaged; registering it again repairs it"
    )


@contextlib.contextmanager
def _extract_model(database: Database, fingerprint: str, temporary_parent: Path) -> Iterator[Path]:
    """Yield a temporary copy of a stored model. Only a small one may use the disk reserve."""
    remove_abandoned_directories(temporary_parent)
    with (
        create_locked_directory(temporary_parent) as directory,
        open_archive(database, fingerprint) as archive,
    ):
        if (size_bytes := archive.seek(0, os.SEEK_END)) > LARGE_WEIGHTS_BYTES:
            check_disk_reserve(directory, size_bytes)
        yield extract_zip(archive, directory / "model", respect_disk_reserve=False)


def _load_verified_model(directory: Path, fingerprint: str) -> Model:
    model = Model.load(directory)
    if model.fingerprint != fingerprint:
        raise ModelError(f"the stored model {fingerprint[:12]} is damaged")
    return model
