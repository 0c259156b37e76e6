import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur_core.errors import CheckFailed, StorageUnavailableError
from demur_service.storage import audit_log, schema


def append_records(database, *names):
    with database.transaction() as connection:
        return audit_log.append_entries(
            connection, [audit_log.AuditEntry(n, "test", "me", '{"é": 1}') for n in names]
        )


def tamper_with_log(database, *statements):
    with database.write() as connection:
        triggers = ["audit_no_update", "audit_no_delete"]
        for trigger in triggers if database.is_sqlite else ["audit_append_only ON audit"]:
            connection.exec_driver_sql(f"DROP TRIGGER {trigger}")
        for statement in statements:
            connection.exec_driver_sql(statement)


def test_concurrent_writers_form_one_chain(database):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: append_records(database, f"a{n}", f"b{n}"), range(40)))
    assert audit_log.verify_chain(database).length == 80


def test_export_matches_documented_hash_formula(database):
    previous_hash = "0" * 64
    for record in append_records(database, "a", "b"):
        line = record.to_json()
        row, body = json.loads(line), line.partition('"body": ')[2][:-1]
        names = ("sequence", "id", "at", "kind", "actor", "idempotency")
        text = "\n".join([previous_hash, *(str(row[name] or "") for name in names), body])
        previous_hash = hashlib.sha256(text.encode()).hexdigest()
        assert row["hash"] == previous_hash


def test_triggers_reject_update_and_delete(database):
    append_records(database, "a")
    for change in (schema.audit.update().values(actor="you"), schema.audit.delete()):
        with (
            pytest.raises(StorageUnavailableError, match="append-only"),
            database.write() as connection,
        ):
            connection.execute(change)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE audit SET body = '{}' WHERE sequence = 2", "record 2 was changed"),
        ("DELETE FROM audit WHERE sequence = 2", "record 2 is missing"),
        ("DELETE FROM audit WHERE sequence = 3", "has 2 records, but had 3"),
    ],
)
def test_tampering_is_detected(database, statement, message):
    append_records(database, "a", "b", "c")
    tamper_with_log(database, statement)
    with pytest.raises(CheckFailed, match=message):
        audit_log.verify_chain(database)


def test_saved_head_detects_rebuilt_chain(database):
    append_records(database, "a", "b")
    saved_head = audit_log.verify_chain(database)
    reset = f"UPDATE state SET audit_length = 0, audit_hash = '{audit_log.GENESIS_HASH}'"
    tamper_with_log(database, "DELETE FROM audit", reset)
    with pytest.raises(CheckFailed, match="had 2"):
        audit_log.verify_chain(database, saved_head)
    append_records(database, "a", "forged", "c")
    assert audit_log.verify_chain(database).length == 3
    with pytest.raises(CheckFailed, match="rewritten"):
        audit_log.verify_chain(database, saved_head)
