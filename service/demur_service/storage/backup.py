"""Backup and restore. A backup is an SQLite file, for either source and target database."""

import shutil
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from demur_core.errors import BadInput, StorageUnavailableError
from demur_service.files.temporary import create_self_deleting_directory
from demur_service.settings import Settings
from demur_service.storage import audit_log, home, schema
from demur_service.storage.database import Database, get_schema_revision
from demur_service.storage.model_registry import verify_stored_certificate, verify_stored_model

# An error may quote an upload's file names and cells, and must not outlive its expiry.
_EXCLUDED_COLUMNS = {("jobs", "error")}
_BATCH_ROW_COUNT = 2000
_ARCHIVE_TABLES = (schema.models.name, schema.model_parts.name)
_UPLOAD_ID_COLUMNS = {schema.model_uploads.name: "id", schema.model_parts.name: "upload"}


def create_backup(database: Database, path: Path, actor: str) -> audit_log.AuditHead:
    """Write a snapshot of a database, which may be in use or read-only, to the new file `path`.

    The backup has the database's schema revision, so the release that wrote it can restore it.
    `path` appears only when it is complete and verified.

    Returns:
        The head of the backup's audit log.

    Raises:
        BadInput: `path` exists, or its directory does not.
        CheckFailed: The audit log, a model or a certificate is damaged.
    """
    if path.exists():
        raise BadInput(f"{path} exists already")
    if not path.parent.is_dir():
        raise BadInput(f"there is no directory {path.parent}")
    if not database.is_read_only():
        with database.write() as connection:
            audit_log.record_event(connection, "backup.started", actor)
    with create_self_deleting_directory(path.parent) as directory:
        temporary_path = directory / "backup.db"
        with closing(Database.create_file(temporary_path)) as copy:
            with (
                database.snapshot() as source,
                copy.begin_migration(str(get_schema_revision(source))) as target,
            ):
                _copy_tables(source, target)
            head = _verify_contents(copy, directory)
        home.move_database_file(temporary_path, path)
    return head


def restore_backup(path: Path, settings: Settings, actor: str) -> audit_log.AuditHead:
    """Verify the backup at `path`, and fill the unused database of `settings` from it.

    A restore that fails or is interrupted leaves neither a database file nor tables.

    Returns:
        The head of the backup's audit log.

    Raises:
        BadInput: `path` is not a backup, or the database is in use.
        CheckFailed: The audit log, a model or a certificate is damaged.
    """
    is_new_file = not (
        settings.database_url or home.has_content(settings.home / home.DATABASE_FILE)
    )
    log_path = settings.home / home.WRITE_AHEAD_LOG_FILE
    if is_new_file and home.has_content(log_path):
        raise BadInput(f"{log_path} belongs to the lost database; move it elsewhere first")
    settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with create_self_deleting_directory(settings.home) as directory:
        # A copy, because a backup of an earlier release is migrated before it is read.
        source_path, new_path = shutil.copyfile(path, directory / "backup.db"), directory / "new.db"
        with closing(Database.from_file(source_path)) as source:
            _check_is_backup(source, path)
            source.migrate()
            head = _verify_contents(source, directory)
            target = Database.create_file(new_path) if is_new_file else Database.connect(settings)
            with closing(target):
                _fill_database(source, target, head, actor)
        if is_new_file and not Database.install_file(new_path, settings.home):
            raise _make_in_use_error()
    return head


def _fill_database(
    source: Database, target: Database, head: audit_log.AuditHead, actor: str
) -> None:
    with source.snapshot() as snapshot, target.begin_migration() as connection:
        connection.execute(schema.state.update().values(id=schema.state.c.id))  # The write lock.
        if audit_log.read_head(connection).length:
            raise _make_in_use_error()
        _copy_tables(snapshot, connection)
        audit_log.record_event(connection, "backup.restored", actor, head=str(head))


def _make_in_use_error() -> BadInput:
    return BadInput("this database is in use; restore into a new one")


def _check_is_backup(source: Database, path: Path) -> None:
    error = BadInput(f"{path} is not a backup of demur, or is damaged")
    try:
        with source.read() as connection:
            is_intact = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() == "ok"
            if not is_intact or get_schema_revision(connection) is None:
                raise error
    except StorageUnavailableError as cause:
        raise error from cause


def _verify_contents(database: Database, directory: Path) -> audit_log.AuditHead:
    """Recompute every stored hash: of each model, each certificate and the audit chain."""
    models, certificates = schema.models.c, schema.certificates.c
    with database.read() as connection:
        for fingerprint in connection.scalars(sa.select(models.fingerprint)).all():
            verify_stored_model(database, fingerprint, directory)
        for row in connection.execute(sa.select(certificates.id, certificates.document)).all():
            verify_stored_certificate(row.id, row.document)
    return audit_log.verify_chain(database)


def _copy_tables(source: sa.Connection, target: sa.Connection) -> None:
    """Replace the rows of `target` by those of `source`, which has the same schema revision."""
    # Reflected, because that revision may be older than `schema`.
    metadata = sa.MetaData()
    metadata.reflect(target)
    excluded_tables = {
        table.name
        for table in schema.metadata.tables.values()
        if not table.info.get("backed_up", True)
    }
    for table in metadata.sorted_tables:
        if table.name in excluded_tables:
            continue
        if target.scalar(sa.select(sa.exists().select_from(table))):  # A migration's initial rows.
            target.execute(table.delete())
        columns = [
            column for column in table.c if (table.name, column.name) not in _EXCLUDED_COLUMNS
        ]
        row_count = 1 if table.name in _ARCHIVE_TABLES else _BATCH_ROW_COUNT
        query = sa.select(*columns).execution_options(yield_per=row_count)
        if table.name in _UPLOAD_ID_COLUMNS:  # A registration in progress is left out.
            uploads = schema.model_uploads.alias().c
            published_ids = sa.select(uploads.id).where(uploads.fingerprint.is_not(None))
            query = query.where(table.c[_UPLOAD_ID_COLUMNS[table.name]].in_(published_ids))
        rows = source.execute(query)
        names = list(rows.keys())
        for batch in rows.partitions():
            target.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in batch])
