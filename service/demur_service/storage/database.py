"""Connections, transactions and migration, for SQLite and PostgreSQL."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa
from sqlalchemy.engine.interfaces import DBAPICursor

from demur_core.errors import BadInput, StorageUnavailableError
from demur_service.files.disk_reserve import check_disk_reserve
from demur_service.files.temporary import create_self_deleting_directory
from demur_service.settings import Settings
from demur_service.storage import home, schema
from demur_service.storage.writer_lock import acquire_writer_lock

type Connection = sa.Connection
"""For annotations in the layers above, which do not import SQLAlchemy."""

_sync_file = getattr(os, "fdatasync", os.fsync)  # macOS has no fdatasync.
_TIMEOUT_S = 5
_TRUNCATION_INTERVAL_S = 2
_TRUNCATION_TIMEOUT_MS = 50
_MIGRATION_LOCK_ID = int.from_bytes(b"demur")
_LATER_RELEASE_MESSAGE = "the database was written by a later release of demur"
_WRONG_DATABASE_HINT = "use the service's own --home or DEMUR_DATABASE_URL"
_POSTGRESQL_TIMEOUTS = {
    "connect_timeout": _TIMEOUT_S,
    "tcp_user_timeout": 1000 * _TIMEOUT_S,
    "keepalives_idle": _TIMEOUT_S,
    "keepalives_interval": 1,
}


class Database:
    """A thread-safe connection pool. Close it before a fork; it reconnects on the next use."""

    def __init__(self, url: sa.URL) -> None:
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self._write_ahead_log_path = f"{url.database}-wal"
        self._directory = Path(self._write_ahead_log_path).parent
        # For messages, so without the user name and password.
        self.location = str(url.database) if self.is_sqlite else f"{url.host}/{url.database}"
        self._engine = sa.create_engine(
            url,
            connect_args={"timeout": _TIMEOUT_S} if self.is_sqlite else _POSTGRESQL_TIMEOUTS,
            pool_size=2,
            max_overflow=4,
            pool_timeout=_TIMEOUT_S,
            hide_parameters=True,
        )
        # Initially true: a process may have died between a deletion and the truncation.
        self._log_holds_erased_data = True
        self._next_truncation_at = 0.0
        self._driver_error: type[Exception] = self._engine.dialect.loaded_dbapi.Error
        sa.event.listen(self._engine, "connect", self._configure_connection)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the SQLite database at `path`, without checking or migrating it."""
        return cls(sa.URL.create("sqlite", database=str(path.resolve())))

    @classmethod
    def create_file(cls, path: Path) -> Self:
        """Create an SQLite file without tables at `path`, readable only by its owner."""
        path.touch(mode=0o600, exist_ok=False)
        return cls.from_file(path)

    @staticmethod
    def install_file(path: Path, home_directory: Path) -> bool:
        """Move a closed SQLite file into a home. Return False if that already has a database."""
        with acquire_writer_lock(home_directory, _TIMEOUT_S):
            if home.has_content(home_directory / home.DATABASE_FILE):
                return False
            home.move_database_file(path, home_directory / home.DATABASE_FILE)
        home.mark_initialized(home_directory)
        return True

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        """Return the database of `settings`, without checking or migrating it."""
        if settings.database_url:
            return cls(_parse_postgresql_url(settings.database_url))
        path = (settings.home / home.DATABASE_FILE).resolve()
        if os.access(path, os.W_OK) and os.access(path.parent, os.W_OK):
            return cls.from_file(path)
        return cls(_build_read_only_url(path))

    @classmethod
    def open_unmigrated(cls, settings: Settings) -> Self:
        """Open the existing database of `settings` at its stored revision, writing nothing.

        Raises:
            BadInput: The database does not exist, was lost, or has a later release's schema.
        """
        if not (settings.database_url or home.has_database(settings.home)):
            raise BadInput(f"there is no database in {settings.home}; {_WRONG_DATABASE_HINT}")
        database = cls.connect(settings)
        with ExitStack() as on_error:
            on_error.callback(database.close)
            with database.read() as connection:
                revision = get_schema_revision(connection)
            if revision is None and database.is_sqlite:
                raise home.make_lost_database_error(settings.home)
            if revision is None:
                raise BadInput(f"the PostgreSQL database has no tables; {_WRONG_DATABASE_HINT}")
            if revision > schema.REVISION:
                raise BadInput(_LATER_RELEASE_MESSAGE)
            on_error.pop_all()
        return database

    @classmethod
    def open(cls, settings: Settings, create: bool = True) -> Self:
        """Open the database of `settings`, and migrate it to this release's schema.

        Args:
            settings: Select the home directory or the PostgreSQL database.
            create: Create the database if it has never existed.

        Raises:
            BadInput: As `open_unmigrated`.
        """
        if create:
            settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        if create and settings.database_url:
            database = cls.connect(settings)
        else:
            if create and not home.has_database(settings.home):
                cls._initialize_home(settings.home)
            database = cls.open_unmigrated(settings)
        database.migrate()
        if database.is_sqlite and not database.is_read_only():
            home.mark_initialized(settings.home)
        return database

    @classmethod
    def _initialize_home(cls, home_directory: Path) -> None:
        """Create the database atomically, so that an interrupted start leaves no empty file."""
        with create_self_deleting_directory(home_directory) as directory:
            with closing(cls.create_file(directory / "new.db")) as database:
                database.migrate()
            cls.install_file(directory / "new.db", home_directory)

    def is_read_only(self) -> bool:
        """Return whether the home, or the PostgreSQL server (such as a standby), is read-only."""
        if self.is_sqlite:
            return self._engine.url.query.get("mode") == "ro"
        with self.read() as connection:
            return bool(connection.exec_driver_sql("SHOW transaction_read_only").scalar() == "on")

    def close(self) -> None:
        """Close the pooled connections."""
        self._engine.dispose()

    def read_group_secret(self) -> str:
        """Return the stored HMAC key for `group` values."""
        with self.read() as connection:
            return str(connection.execute(sa.select(schema.state.c.group_secret)).scalar_one())

    @contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """Yield a connection that commits nothing.

        Raises:
            StorageUnavailableError: For any database error inside the context.
        """
        try:
            with self._engine.connect() as connection:
                yield connection
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, self._driver_error) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0]
            raise StorageUnavailableError(f"the database cannot be used: {cause}") from error

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """Yield a connection with snapshot isolation and no idle timeout."""
        with self.read() as connection:
            connection.exec_driver_sql(
                "BEGIN"
                if self.is_sqlite
                else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY; "
                "SET LOCAL idle_in_transaction_session_timeout = 0"
            )
            yield connection

    @contextmanager
    def write(self, increment_revision: bool = False) -> Iterator[sa.Connection]:
        """Yield a transaction that holds the global write lock.

        Args:
            increment_revision: Make every worker reload its keys and its deployment.
        """
        with self.transaction() as connection:
            revision = schema.state.c.revision + int(increment_revision)
            connection.execute(schema.state.update().values(revision=revision))
            yield connection

    @contextmanager
    def transaction(self) -> Iterator[sa.Connection]:
        """Yield a transaction without the global write lock. Its commit is durable on exit."""
        if self.is_sqlite and self.is_read_only():
            raise StorageUnavailableError("the database cannot be written: its home is read-only")
        with self.read() as connection:
            writer_lock = (
                acquire_writer_lock(self._directory, _TIMEOUT_S)
                if self.is_sqlite
                else nullcontext()
            )
            with writer_lock, connection.begin():
                yield connection
            if self.is_sqlite:
                # The fsync of `synchronous = FULL`, but after the writer lock is released, so
                # that workers flush concurrently.
                log_descriptor = os.open(self._write_ahead_log_path, os.O_RDONLY)
                try:
                    _sync_file(log_descriptor)
                finally:
                    os.close(log_descriptor)

    def check_disk_reserve(self, size_bytes: int) -> None:
        """Raise DiskFullError if storing `size_bytes` in SQLite would use the disk reserve.

        The disk of a PostgreSQL server is not visible from here, and is not checked.
        """
        if self.is_sqlite:
            # Each page is written twice: to the write-ahead log, then to the database file.
            check_disk_reserve(self._directory, 2 * size_bytes)

    def schedule_log_truncation(self) -> None:
        """Call after committing a deletion of patient data, which the write-ahead log retains."""
        self._log_holds_erased_data = True

    def truncate_log_if_scheduled(self) -> None:
        """Checkpoint and empty SQLite's write-ahead log. Each worker calls this as it polls.

        A reader of an older snapshot blocks the truncation; a later call then retries it.
        """
        is_due = self._log_holds_erased_data and time.monotonic() >= self._next_truncation_at
        if not (self.is_sqlite and is_due):
            return
        self._next_truncation_at = time.monotonic() + _TRUNCATION_INTERVAL_S
        # Cleared first, so that a deletion during the checkpoint schedules another one.
        self._log_holds_erased_data, is_blocked = False, True
        try:
            with self.read() as connection:
                # Copies most pages without blocking writers.
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").all()
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_TRUNCATION_TIMEOUT_MS}")
                try:
                    with acquire_writer_lock(self._directory, _TIMEOUT_S):
                        result = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
                        is_blocked = bool(result.one().busy)
                finally:
                    connection.exec_driver_sql(f"PRAGMA busy_timeout = {1000 * _TIMEOUT_S}")
        finally:
            if is_blocked:
                self.schedule_log_truncation()

    def migrate(self) -> None:
        """Upgrade the schema to this release's revision. Concurrent calls are serialised."""
        with self.read() as connection:
            if get_schema_revision(connection) == schema.REVISION:
                return
        with self.begin_migration():
            pass

    @contextmanager
    def begin_migration(self, revision: str = "head") -> Iterator[sa.Connection]:
        """Yield a transaction that has upgraded the schema to `revision`; an error undoes both."""
        from alembic import command, config, util  # Slow to import, and seldom needed.

        with self.transaction() as connection:
            connection.exec_driver_sql(
                "BEGIN IMMEDIATE"
                if self.is_sqlite
                else "SET LOCAL lock_timeout = 0; "
                f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK_ID})"
            )
            alembic_config = config.Config(attributes={"connection": connection})
            script_directory = str(Path(__file__).with_name("migrations"))
            alembic_config.set_main_option("script_location", script_directory.replace("%", "%%"))
            try:
                command.upgrade(alembic_config, revision)
            except util.CommandError as error:
                raise BadInput(_LATER_RELEASE_MESSAGE) from error
            yield connection

    def _configure_connection(self, connection: Any, _record: object) -> None:
        if self.is_sqlite and self.is_read_only():
            if "vfs" in self._engine.url.query:
                # Keeps the log's index in memory, since its file cannot be created.
                connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        elif isinstance(connection, sqlite3.Connection):
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON; "
                "PRAGMA secure_delete = ON"  # An expired image must not linger in free pages.
            )
        else:
            # A replica that freezes while it holds the write lock must not block the others.
            connection.execute(
                f"SET lock_timeout = '{_TIMEOUT_S}s'; "
                f"SET idle_in_transaction_session_timeout = '{3 * _TIMEOUT_S}s'"
            )
            connection.commit()


def get_driver_cursor(connection: sa.Connection) -> tuple[DBAPICursor, str]:
    """Return a DB-API cursor on `connection`, and the driver's parameter placeholder."""
    return connection.connection.cursor(), "?" if connection.dialect.name == "sqlite" else "%s"


def get_schema_revision(connection: sa.Connection) -> str | None:
    """Return the stored schema revision, or None if the database has no demur tables."""
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision


def _build_read_only_url(path: Path) -> sa.URL:
    """SQLite reads a WAL database through two side files, and cannot create them here."""
    query = {"uri": "true", "mode": "ro"}
    if not Path(f"{path}-wal").exists():
        query["immutable"] = "1"  # No process has it open, and all commits are in the file.
    elif not Path(f"{path}-shm").exists():
        query["vfs"] = "unix-none"  # No process has it open, so no lock is needed.
    return sa.URL.create("sqlite", database=path.as_uri(), query=query)


def _parse_postgresql_url(url_text: str) -> sa.URL:
    message = "DEMUR_DATABASE_URL must have the form postgresql://USER:PASSWORD@HOST/DATABASE"
    try:
        url = sa.make_url(url_text)
    except sa.exc.ArgumentError, ValueError:
        raise BadInput(message) from None
    if url.get_backend_name() not in ("postgresql", "postgres"):
        raise BadInput(message)
    return url.set(drivername="postgresql+psycopg")
