"""`demur keys`, `demur audit` and `demur backup`."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.demur.cli_runner import run_demur


@pytest.fixture
def run_in_home(tmp_path):
    def run(*arguments, home="home"):
        variables = {"DEMUR_HOME": str(tmp_path / home), "DEMUR_DATABASE_URL": None}
        return run_demur(*arguments, **variables)

    return run


def test_key_creation_and_revocation_are_audited(run_in_home):
    options = ("--new-database", "--name", "lab", "--days", "2", "--json")
    created = json.loads(run_in_home("keys", "create", *options).stdout)
    assert "active" in run_in_home("keys", "list").stdout
    assert run_in_home("keys", "revoke", created["id"]).exit_code == 0
    [listed] = json.loads(run_in_home("keys", "list", "--json").stdout)
    assert (listed["name"], listed["status"]) == ("lab", "revoked")
    exported = run_in_home("audit", "export").stdout
    kinds = [json.loads(line)["kind"] for line in exported.splitlines()]
    assert kinds == ["key.created", "key.revoked"]
    assert created["key"] not in exported
    assert run_in_home("audit", "export", "--after", 1).stdout.count("\n") == 1
    assert run_in_home("keys", "revoke", "unknown").exit_code == 2
    assert run_in_home("keys", "create", "--name", "two\nlines").exit_code == 2


def test_verify_fails_on_a_changed_record_and_on_a_wrong_home(run_in_home, tmp_path):
    assert run_in_home("audit", "verify").exit_code == 2
    run_in_home("keys", "create", "--new-database")
    assert (
        run_in_home("audit", "verify", "--head", run_in_home("audit", "verify").stdout).exit_code
        == 0
    )
    with closing(sqlite3.connect(tmp_path / "home/demur.db")) as connection:
        connection.executescript("DROP TRIGGER audit_no_update; UPDATE audit SET actor = 'other'")
    failed = run_in_home("audit", "verify")
    assert failed.exit_code == 1
    assert "record 1 was changed" in failed.stderr


def test_backup_round_trip(run_in_home, tmp_path):
    run_in_home("keys", "create", "--new-database", "--name", "kept")
    head = run_in_home("backup", "create", file := tmp_path / "backup").stdout
    assert run_in_home("backup", "create", file).exit_code == 2
    assert run_in_home("backup", "restore", file, home="new").stdout == head
    assert "kept" in run_in_home("keys", "list", home="new").stdout
    assert run_in_home("backup", "restore", file).exit_code == 2
    file.write_text("something else")
    assert "not a backup" in run_in_home("backup", "restore", file, home="third").stderr
