"""Group commit: concurrent decisions are written to the audit log in one transaction."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from demur_service.concurrency import resolve_futures_threadsafe
from demur_service.metrics import Metrics
from demur_service.storage import audit_log
from demur_service.storage.audit_log import AuditEntry, AuditRecord
from demur_service.storage.database import Database
from demur_service.storage.drift_states import StreamUpdater

type EntryReviser = Callable[[StreamUpdater], Sequence[AuditEntry] | None]
"""Runs in the commit's transaction, and returns a replacement for each entry, or None."""

_MAX_GROUP_ENTRIES = 4096


class _PendingAppend(NamedTuple):
    future: asyncio.Future[list[AuditRecord]]
    entries: Sequence[AuditEntry]
    revise: EntryReviser | None


class AuditWriter:
    """Appends to the audit log from a dedicated thread."""

    def __init__(self, database: Database, metrics: Metrics) -> None:
        self.is_failing = False
        """Whether the last commit failed."""
        self._database = database
        self._metrics = metrics
        self._pending: list[_PendingAppend] = []
        self._queue: queue.SimpleQueue[list[_PendingAppend]] = queue.SimpleQueue()
        threading.Thread(target=self._run_commit_loop, name="audit", daemon=True).start()

    def append(
        self, entries: Sequence[AuditEntry], revise: EntryReviser | None = None
    ) -> asyncio.Future[list[AuditRecord]]:
        """Return a future of the records, resolved at commit; see `audit_log.append_entries`."""
        loop = asyncio.get_running_loop()
        future = loop.create_future()
        if not self._pending:
            loop.call_soon(self._submit_pending)  # After the other requests of this loop iteration.
        self._pending.append(_PendingAppend(future, entries, revise))
        return future

    def _submit_pending(self) -> None:
        self._queue.put(self._pending)
        self._pending = []

    def _run_commit_loop(self) -> None:
        while True:
            group = self._queue.get()
            while (
                not self._queue.empty()
                and sum(len(item.entries) for item in group) < _MAX_GROUP_ENTRIES
            ):
                group += self._queue.get()
            try:
                records = iter(self._commit_group(group))
            except Exception as error:
                self.is_failing = True
                resolve_futures_threadsafe([(item.future, error) for item in group])
            else:
                self.is_failing = False
                resolve_futures_threadsafe(
                    [(item.future, [next(records) for _ in item.entries]) for item in group]
                )

    def _commit_group(self, group: list[_PendingAppend]) -> list[AuditRecord]:
        started_at = time.perf_counter()
        with self._database.transaction() as connection:
            streams = StreamUpdater(connection)
            entries: list[AuditEntry] = []
            for item in group:
                revised_entries = item.revise(streams) if item.revise else None
                entries += revised_entries or item.entries
            streams.store()
            records = audit_log.append_entries(connection, entries)
        self._metrics.audit_commit_seconds.observe(time.perf_counter() - started_at)
        return records
