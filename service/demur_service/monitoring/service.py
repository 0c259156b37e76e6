"""A worker's monitoring tasks. The leader of each replica consumes the log; any worker may too."""

import asyncio
import functools
import threading
import time
from collections.abc import Callable

from demur_calibration.decision import get_certified_model
from demur_service.logging_config import log
from demur_service.metrics import Metrics
from demur_service.monitoring.evaluator import advance_monitors
from demur_service.monitoring.gauges import MonitoringGauges
from demur_service.monitoring.log_consumer import consume_audit_batch
from demur_service.monitoring.status import list_guarantee_statuses
from demur_service.monitoring.time_series import get_bucket_counts
from demur_service.storage import counters, log_cursor, review_images
from demur_service.storage.database import Database
from demur_service.storage.model_registry import Registry
from demur_service.storage.schema import format_timestamp

_CONSUME_INTERVAL_S = 1
_REPORT_INTERVAL_S = 5
_PROCESSING_TIMEOUT_S = 2


class MonitoringService:
    """Consumes the audit log, advances the monitors and updates their gauges.

    Attributes:
        get_certificate: Returns a registered certificate by its id, from a cache.
        get_labels: Returns the class names of a served certificate by its id, from a cache.
    """

    def __init__(
        self, database: Database, registry: Registry, metrics: Metrics, is_leader: bool
    ) -> None:
        self.get_certificate = functools.lru_cache(256)(registry.get_certificate)
        self.get_labels = functools.lru_cache(256)(self._load_labels)
        self._database = database
        self._registry = registry
        self._is_leader = is_leader
        self._latency_histogram = metrics.get_latency_histogram("/v1/predict")
        self._stored_latency_counts = get_bucket_counts(self._latency_histogram)
        self._consumer_lock = threading.Lock()
        self._gauges = MonitoringGauges()

    def process_pending_records(self) -> bool:
        """Consume the audit log and advance the monitors. False if that timed out."""
        deadline = time.monotonic() + _PROCESSING_TIMEOUT_S
        with self._consumer_lock:
            while time.monotonic() < deadline:
                started_at = format_timestamp()
                is_at_end = consume_audit_batch(self._database, self.get_certificate)
                if is_at_end and advance_monitors(self._database, self.get_certificate, started_at):
                    return True
        return False

    async def run_background_tasks(self) -> None:
        """Run this worker's periodic tasks until cancelled."""
        tasks = [_run_periodically(self._store_latency, _REPORT_INTERVAL_S)]
        if self._is_leader:
            tasks += [
                _run_periodically(self.process_pending_records, _CONSUME_INTERVAL_S),
                _run_periodically(self._delete_expired_images, _REPORT_INTERVAL_S),
                _run_periodically(self._update_gauges, _REPORT_INTERVAL_S),
            ]
        await asyncio.gather(*tasks)

    def _load_labels(self, certificate_id: str) -> tuple[str, str]:
        return self._registry.get_labels(get_certified_model(self.get_certificate(certificate_id)))

    def _store_latency(self) -> None:
        counts, minute = get_bucket_counts(self._latency_histogram), counters.get_current_minute()
        if added := counts - self._stored_latency_counts:
            rows = {(counters.LATENCY_SERIES, minute, bucket): added[bucket] for bucket in added}
            with self._database.write() as connection:
                counters.add_counts(connection, rows)
            self._stored_latency_counts = counts

    def _delete_expired_images(self) -> None:
        review_images.delete_expired_images(self._database)

    def _update_gauges(self) -> None:
        certificates = {
            activation.deployment: self.get_certificate(activation.certificate)
            for activation in self._registry.deployments.list_current()
            if activation.certificate
        }
        with self._database.read() as connection:
            self._gauges.lag_s.set(log_cursor.get_lag_s(connection))
            self._gauges.update(
                [list_guarantee_statuses(connection, *item) for item in certificates.items()]
            )


async def _run_periodically(task: Callable[[], object], interval_s: float) -> None:
    """Run `task` in a thread until cancelled. Only the first of consecutive failures is logged."""
    is_failing = False
    while True:
        try:
            await asyncio.to_thread(task)
            is_failing = False
        except Exception as error:
            if not is_failing:
                log.error("monitoring failed: %s", error, exc_info=not isinstance(error, OSError))
            is_failing = True
        await asyncio.sleep(interval_s)
