import json
import sqlite3
from contextlib import closing

import pytest
from click.testing import CliRunner

from demur.cli.main import main
from demur_core.errors import BadInput
from demur_service.settings import Settings
from demur_service.storage import backup
from demur_service.storage.database import Database


def run_command(settings, *arguments):
    variables = {"DEMUR_HOME": str(settings.home), "DEMUR_DATABASE_URL": settings.database_url}
    return CliRunner(env=variables).invoke(main, arguments, catch_exceptions=False)


def drop_tables(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA journal_mode = WAL")


def delete_from_released_home(path):
    path.unlink()
    path.with_name("initialized").rename(path.with_name("start.lock"))


@pytest.mark.parametrize(
    "lose_database",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.unlink(),
        drop_tables,
        delete_from_released_home,
    ],
)
def test_lost_database_is_refused_until_restored(tmp_path, lose_database):
    settings = Settings(home=tmp_path / "home")
    with closing(Database.open(settings)) as database:
        head = backup.create_backup(database, tmp_path / "backup", "test")
    lose_database(settings.home / "demur.db")
    with pytest.raises(BadInput, match="empty or missing"):
        Database.open(settings)
    assert run_command(settings, "keys", "create", "--new-database").exit_code == 2
    assert backup.restore_backup(tmp_path / "backup", settings, "test") == head
    assert run_command(settings, "audit", "verify", "--head", str(head)).exit_code == 0


def test_commands_create_database_only_with_new_database_option(settings, tmp_path):
    for arguments in (
        ("keys", "create"),
        ("keys", "list"),
        ("keys", "revoke", "id"),
        ("audit", "verify"),
        ("backup", "create", str(tmp_path / "backup")),
    ):
        result = run_command(settings, *arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "--home or DEMUR_DATABASE_URL" in result.stderr
    assert not settings.home.exists()
    assert run_command(settings, "keys", "create", "--new-database").exit_code == 0
    assert run_command(settings, "keys", "create").exit_code == 0


def test_revoking_last_admin_key_needs_yes(settings, database):
    first, last = (
        json.loads(run_command(settings, "keys", "create", "--role", "admin", "--json").stdout)[
            "id"
        ]
        for _ in range(2)
    )
    assert run_command(settings, "keys", "revoke", first).exit_code == 0
    refused = run_command(settings, "keys", "revoke", last)
    assert refused.exit_code == 2
    assert "last active admin key" in refused.stderr
    assert "active" in run_command(settings, "keys", "list").stdout
    assert run_command(settings, "keys", "revoke", last, "--yes").exit_code == 0
    assert "active" not in run_command(settings, "keys", "list").stdout
