import io
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing

import pytest

from demur_core.errors import BadInput, CheckFailed
from demur_service.settings import Settings
from demur_service.storage import api_keys, audit_log, backup, schema
from demur_service.storage.blob_store import BlobStore
from demur_service.storage.database import Database, get_schema_revision
from demur_service.storage.jobs import JobStore
from demur_service.storage.model_registry import Registry
from tests.support.mounts import build_read_only_prefix
from tests.support.server import DEMUR_EXECUTABLE, build_environment, wait_until

sqlite_only = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)

# Runs `demur`, and pauses it indefinitely once it has copied the tables.
PAUSED_COMMAND = """
import signal
from demur.cli.main import main
from demur_service.storage import backup

def copy_and_pause(*arguments, copy_tables=backup._copy_tables):
    copy_tables(*arguments)
    print("copied", flush=True)
    signal.pause()

backup._copy_tables = copy_and_pause
main()
"""


def register_model_and_certificate(database, settings, certified):
    registry = Registry(database, settings.home)
    registry.add_model(certified.model, "test")
    registry.add_certificate(certified.certificate, "test")


def flip_byte(content):
    index = len(content) // 2
    return content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]


def change_weight(archive):
    """The zip's own checksums stay valid, so only the fingerprint reveals it."""
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(changed, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            is_weights = name == "weights.safetensors"
            target.writestr(name, content[:-1] + bytes([content[-1] ^ is_weights]))
    return changed.getvalue()


def damage_file(path, table, column, damage):
    with closing(sqlite3.connect(path)) as connection, connection:
        [value] = connection.execute(f"SELECT {column} FROM {table}").fetchone()
        connection.execute(f"UPDATE {table} SET {column} = ?", [damage(value)])


@sqlite_only
@pytest.mark.parametrize(
    ("table", "column", "damage"),
    [
        ("models", "archive", flip_byte),
        ("models", "archive", change_weight),
        ("certificates", "document", lambda text: text.replace("0.05", "0.01")),
        ("certificates", "document", lambda text: text[:100]),
    ],
)
def test_damage_fails_create_and_restore(
    settings, database, certified, tmp_path, table, column, damage
):
    register_model_and_certificate(database, settings, certified)
    (output_directory := tmp_path / "backups").mkdir()
    backup.create_backup(database, path := tmp_path / "backup", "test")
    message = f"stored {table[:-1]} .* is damaged"

    damage_file(path, table, column, damage)
    with pytest.raises(CheckFailed, match=message):
        backup.restore_backup(path, Settings(home=tmp_path / "new"), "test")
    assert list((tmp_path / "new").iterdir()) == []

    damage_file(settings.home / "demur.db", table, column, damage)
    with pytest.raises(CheckFailed, match=message):
        backup.create_backup(database, output_directory / "backup", "test")
    assert list(output_directory.iterdir()) == []

    register_model_and_certificate(database, settings, certified)
    assert backup.create_backup(
        database, output_directory / "backup", "test"
    ) == audit_log.verify_chain(database)


@sqlite_only
def test_truncated_backup_is_refused(database, tmp_path):
    backup.create_backup(database, path := tmp_path / "backup", "test")
    os.truncate(path, path.stat().st_size - 4096)
    with pytest.raises(BadInput, match="damaged"):
        backup.restore_backup(path, Settings(home=tmp_path / "new"), "test")


def kill_after_copy(arguments, **settings):
    command = [sys.executable, "-c", PAUSED_COMMAND, "backup", *arguments]
    with subprocess.Popen(
        command, env=build_environment(**settings), stdout=subprocess.PIPE, process_group=0
    ) as process:
        assert process.stdout.readline() == b"copied\n"
        os.killpg(process.pid, signal.SIGKILL)


@sqlite_only
def test_killed_backup_leaves_no_file(settings, database, tmp_path):
    (output_directory := tmp_path / "backups").mkdir()
    kill_after_copy(["create", output_directory / "backup"], home=settings.home)
    wait_until(lambda: not any(output_directory.iterdir()), 10, "the partial copy's deletion")


def test_killed_restore_leaves_no_database(settings, tmp_path):
    with closing(Database.open(Settings(home=tmp_path / "source"))) as source:
        head = backup.create_backup(source, path := tmp_path / "backup", "test")
    kill_after_copy(["restore", path], home=settings.home, database_url=settings.database_url)
    wait_until(lambda: not any(settings.home.iterdir()), 10, "the partial copy's deletion")
    with pytest.raises(BadInput, match=r"no database|no tables"):
        Database.open(settings, create=False)
    assert backup.restore_backup(path, settings, "test") == head


def test_backup_keeps_older_schema_revision_and_does_not_migrate_source(settings, tmp_path):
    settings.home.mkdir()
    (settings.home / "demur.db").touch()
    with (
        closing(Database.connect(settings)) as old_database,
        old_database.begin_migration("0001") as connection,
    ):
        audit_log.record_event(connection, "test", "test")
    with closing(Database.open_unmigrated(settings)) as old_database:
        head = backup.create_backup(old_database, path := tmp_path / "backup", "test")
        with old_database.read() as connection:
            assert get_schema_revision(connection) == "0001"
    backup.restore_backup(path, new_settings := Settings(home=tmp_path / "new"), "test")
    with (
        closing(Database.open_unmigrated(new_settings)) as new_database,
        new_database.read() as connection,
    ):
        assert get_schema_revision(connection) == schema.REVISION
        assert audit_log.verify_chain(new_database, head).length == 3


def test_job_error_of_revision_0001_is_not_restored_and_expires(tmp_path):
    (old_home := tmp_path / "old").mkdir()
    ended_at = "2020-01-01T00:00:00.000000+00:00"
    row = dict.fromkeys(("id", "actor", "kind", "queue", "task", "request"), "test")
    row |= {"created_at": ended_at, "heard_at": ended_at, "status": "failed", "done": 0}
    with (
        closing(Database.create_file(old_home / "demur.db")) as old_database,
        old_database.begin_migration("0001") as connection,
    ):
        connection.execute(schema.jobs.insert(), row | {"error": "Doe_Jane", "error_code": "code"})
    backup.restore_backup(old_home / "demur.db", Settings(home=tmp_path / "new"), "test")
    assert b"Doe_Jane" not in (tmp_path / "new/demur.db").read_bytes()
    with closing(Database.open(Settings(home=old_home))) as database:
        assert JobStore(database, 30).get_job("test", "test").state.error == "Doe_Jane"
        BlobStore(database, retention_hours=24).delete_expired()
        assert JobStore(database, 30).get_job("test", "test").state.error_code == "code"
        assert not any(b"Doe_Jane" in path.read_bytes() for path in old_home.iterdir())


@sqlite_only
@pytest.mark.parametrize("state", ["stopped", "running", "copied without its log index"])
def test_verify_and_backup_work_on_read_only_home(settings, database, tmp_path, state):
    for _ in range(3):
        api_keys.create_key(database, api_keys.ApiKeyCreate(name="test"), "test")
    expected_head, home = f"{audit_log.verify_chain(database)}\n", settings.home
    if state == "stopped":
        database.close()
    elif state != "running":
        home = shutil.copytree(home, tmp_path / "a copy?", ignore=shutil.ignore_patterns("*-shm"))
    prefix = build_read_only_prefix(home)

    def run_command(*arguments):
        command = [*prefix, DEMUR_EXECUTABLE, *arguments, "--home", home]
        return subprocess.run(command, capture_output=True, text=True)

    for arguments in (("audit", "verify"), ("backup", "create", tmp_path / "backup")):
        result = run_command(*arguments)
        assert result.stdout == expected_head, result.stderr
    if state == "stopped":
        assert "read-only" in run_command("keys", "create").stderr
