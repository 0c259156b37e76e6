import os
import random
from contextlib import closing
from datetime import timedelta

import pytest
import sqlalchemy as sa

from demur_core.errors import CheckFailed, DiskFullError, StorageUnavailableError
from demur_scoring.model import weights
from demur_scoring.model.artifact import Model
from demur_service.settings import Settings
from demur_service.storage import audit_log, backup, model_archives
from demur_service.storage.database import Database
from demur_service.storage.model_registry import Registry
from demur_service.storage.schema import model_parts, model_uploads

PART_COUNT = 8


@pytest.fixture(autouse=True)
def model(certified, monkeypatch):
    """A model that counts as large, with an archive of about `PART_COUNT` parts."""
    size_bytes = (certified.model.directory / "weights.safetensors").stat().st_size
    monkeypatch.setattr(model_archives, "PART_BYTES", size_bytes // PART_COUNT)
    monkeypatch.setattr(weights, "LARGE_WEIGHTS_BYTES", 0)
    return Model.load(certified.model.directory)


@pytest.fixture
def registry(database, settings):
    return Registry(database, settings.home)


def count_rows(database, table):
    with database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


def call_before_part(monkeypatch, database, part_index, callback):
    """Call `callback` once, between two transactions of a registration."""
    calls = iter([lambda: None] * part_index + [callback])
    monkeypatch.setattr(database, "check_disk_reserve", lambda _: next(calls, lambda: None)())


def start_upload(database):
    """Leave what a killed registration leaves."""
    upload = model_archives.ArchiveUpload(database, respect_disk_reserve=False)
    upload.write(bytes(3 * model_archives.PART_BYTES))
    return upload


def test_parts_reach_a_replica_and_a_restored_backup(database, registry, model, tmp_path):
    registry.add_model(model, "test")
    part_count = count_rows(database, model_parts)
    assert part_count >= PART_COUNT
    (tmp_path / "replica").mkdir()
    copy = Registry(database, tmp_path / "replica").load_model(model.fingerprint)
    assert copy.fingerprint == model.fingerprint
    start_upload(database)
    backup.create_backup(database, tmp_path / "backup", "test")
    target = Settings(home=tmp_path / "restored")
    backup.restore_backup(tmp_path / "backup", target, "test")
    with closing(Database.open(target)) as restored:
        copy = Registry(restored, target.home).load_model(model.fingerprint)
        assert copy.fingerprint == model.fingerprint
        assert count_rows(restored, model_parts) == part_count


def test_registration_holds_no_lock_and_is_invisible(database, registry, model, monkeypatch):
    listings = []

    def write_and_list():
        with database.write() as connection:
            audit_log.record_event(connection, "test.event", "test")
        listings.append((registry.list_models(), count_rows(database, model_parts)))

    call_before_part(monkeypatch, database, 3, write_and_list)
    registry.add_model(model, "test")
    assert listings == [([], 3)]


def test_concurrent_registrations_store_one_copy(database, registry, model, monkeypatch):
    call_before_part(monkeypatch, database, 3, lambda: registry.add_model(model, "other"))
    registry.add_model(model, "test")
    assert count_rows(database, model_uploads) == 1
    assert PART_COUNT <= count_rows(database, model_parts) < PART_COUNT + 3
    assert registry.load_model(model.fingerprint).fingerprint == model.fingerprint


def test_failed_registration_leaves_nothing(database, registry, model, monkeypatch):
    def fail():
        raise DiskFullError("full")

    call_before_part(monkeypatch, database, 3, fail)
    with pytest.raises(DiskFullError):
        registry.add_model(model, "test")
    assert registry.list_models() == []
    assert count_rows(database, model_parts) == count_rows(database, model_uploads) == 0


def test_only_idle_uploads_expire(database, registry, model, monkeypatch):
    registry.add_model(model, "test")
    part_count = count_rows(database, model_parts)
    upload = start_upload(database)
    model_archives.delete_abandoned_parts(database)
    assert count_rows(database, model_parts) == part_count + 2
    monkeypatch.setattr(model_archives, "UPLOAD_IDLE_TIMEOUT", timedelta(0))
    model_archives.delete_abandoned_parts(database)
    assert count_rows(database, model_parts) == part_count
    with pytest.raises(StorageUnavailableError, match="stalled"), database.write() as connection:
        upload.publish(connection, model.fingerprint)
    assert registry.load_model(model.fingerprint).fingerprint == model.fingerprint


@pytest.mark.parametrize("part_index", [2, -1])
def test_missing_part_is_detected_and_repaired(database, registry, model, tmp_path, part_index):
    registry.add_model(model, "test")
    with database.write() as connection:
        starts = sorted(connection.scalars(sa.select(model_parts.c.start)))
        connection.execute(model_parts.delete().where(model_parts.c.start == starts[part_index]))
    with pytest.raises(CheckFailed, match="is damaged"):
        backup.create_backup(database, tmp_path / "backup", "test")
    registry.add_model(model, "test")
    assert count_rows(database, model_parts) == len(starts)
    assert registry.load_model(model.fingerprint).fingerprint == model.fingerprint


def test_random_reads_match_the_whole_archive(database, registry, model):
    registry.add_model(model, "test")
    rng = random.Random(0)
    with model_archives.open_archive(database, model.fingerprint) as archive:
        content = archive.read()
        assert (model.directory / "weights.safetensors").read_bytes() in content
        assert archive.seek(0, os.SEEK_END) == len(content)
        for _ in range(20):
            start, size_bytes = rng.randrange(len(content)), rng.randrange(len(content) // 2)
            archive.seek(start)
            assert archive.read(size_bytes) == content[start : start + size_bytes]
