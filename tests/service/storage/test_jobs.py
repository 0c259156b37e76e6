import io
import os
import time
from contextlib import closing

import pytest

from demur_core.errors import DemurError, NotFoundError
from demur_service.limits import MAX_WAITING_JOBS, MIB
from demur_service.storage import blob_store as blob_store_module
from demur_service.storage.blob_store import BlobStore
from demur_service.storage.database import Database
from demur_service.storage.jobs import JobStore


@pytest.fixture
def jobs(database):
    return JobStore(database, heartbeat_timeout_s=600)


@pytest.fixture
def add_job(jobs):
    def add(job_id):
        """The id's first letter is its key."""
        jobs.add_job(
            job_id, kind="slide", actor=job_id[0], queue="queue", task={}, upload_sha256=""
        )

    return add


def test_jobs_run_round_robin_between_keys(jobs, add_job):
    waiting, run_order = ["a1", "a2", "a3", "a4", "b1", "b2", "c1"], []
    for job_id in waiting:
        add_job(job_id)
    while waiting:
        [running] = [job_id for job_id in waiting if jobs.heartbeat_and_try_start(job_id, "queue")]
        waiting.remove(running)
        run_order.append(running)
        jobs.finish_slide(running, {}, {}, running[0])
    assert run_order == ["a1", "b1", "c1", "a2", "b2", "a3", "a4"]


def test_job_record_is_visible_only_to_its_key(jobs, add_job):
    add_job("a1")
    add_job("b1")
    jobs.finish_slide("a1", {"tiles": 3}, {}, "a")
    record = jobs.get_job("slide", "a1", actor="a")
    assert (record.state.status, record.summary_json) == ("succeeded", '{"tiles": 3}')
    assert jobs.list_jobs("slide", actor="a") == [record]
    assert [record.state.id for record in jobs.list_jobs("slide")] == ["b1", "a1"]
    for kind, actor in (("slide", "b"), ("calibration", None)):
        with pytest.raises(NotFoundError):
            jobs.get_job(kind, "a1", actor)


def test_full_queue_accepts_first_job_of_another_key(add_job):
    for key in "abcd":
        for index in range(MAX_WAITING_JOBS):
            add_job(f"{key}{index}")
        with pytest.raises(DemurError, match="jobs of this key"):
            add_job(f"{key}-extra")
    add_job("e1")
    with pytest.raises(DemurError, match="Too many jobs are"):
        add_job("e2")


@pytest.mark.parametrize("settings", ["sqlite"], indirect=True)
def test_expired_blob_is_erased_after_reader_ends(settings, database, monkeypatch):
    monkeypatch.setattr(blob_store_module, "_BATCH_BYTES", MIB)
    content = os.urandom(3 * MIB)  # Incompressible, so it is stored verbatim.
    blob_store = BlobStore(database, retention_hours=1e-9)
    blob_store.put_file("job", "tiles.csv", io.BytesIO(content))

    def is_on_disk():
        stored = b"".join(path.read_bytes() for path in settings.home.glob("demur.db*"))
        return any(content[start : start + 32] in stored for start in range(99, 3 * MIB, 200_000))

    with closing(Database.open(settings)) as other, other.snapshot() as connection:
        connection.exec_driver_sql("SELECT count(*) FROM results").all()
        for _ in range(5):
            blob_store.delete_expired()
        assert is_on_disk()
    monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 5)
    blob_store.delete_expired()
    assert not is_on_disk()
