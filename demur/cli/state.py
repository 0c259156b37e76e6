"""Access to the state in the home directory: the service's database and the attempt log."""

import getpass
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from demur_calibration.attempt_log import AttemptLog
    from demur_service.storage.database import Database


def open_database(home: Path | None, create: bool = False) -> AbstractContextManager[Database]:
    """Open and migrate the database. A missing one is BadInput, unless `create` is set."""
    from demur_service.settings import Settings
    from demur_service.storage.database import Database

    return closing(Database.open(Settings.from_options(home=home), create))


def open_unmigrated_database(home: Path | None) -> AbstractContextManager[Database]:
    """Open the database as it is, also in a read-only home or at an earlier schema revision."""
    from demur_service.settings import Settings
    from demur_service.storage.database import Database

    return closing(Database.open_unmigrated(Settings.from_options(home=home)))


def open_attempt_log() -> AttemptLog:
    """Return the command line's attempt log, in DEMUR_HOME."""
    from demur_calibration.attempt_log import FileAttemptLog
    from demur_service.settings import Settings

    return FileAttemptLog(Settings.from_options().home / "attempts.jsonl")


def get_actor() -> str:
    """Return the audit log's `actor` for the user who runs the command."""
    try:
        return f"command:{getpass.getuser()}"
    except OSError:  # A container's user may have no name.
        return "command"
