"""Prometheus metrics, aggregated over the workers. No label value comes from a caller."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest, values
from prometheus_client.multiprocess import MultiProcessCollector

from demur_service.files.temporary import create_locked_directory, remove_abandoned_directories

_LATENCY_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@contextmanager
def create_metrics_directory() -> Iterator[None]:
    """Provide the metrics directory of the workers that are started within the context."""
    # In memory where possible: a mapped file on a full disk kills the process that writes to it.
    parent = Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir())
    remove_abandoned_directories(parent)
    with create_locked_directory(parent) as directory:
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(directory)
        yield


class Metrics:
    """One worker's instruments. A restarted worker with the same `slot` continues its counts."""

    def __init__(self, slot: int) -> None:
        values.ValueClass = values.MultiProcessValue(lambda: slot)  # type: ignore[no-untyped-call]
        requests = Counter("demur_requests", "HTTP requests.", ["route", "status"])
        latency = Histogram(
            "demur_request_seconds", "Request latency.", ["route"], buckets=_LATENCY_BUCKETS_S
        )
        decisions = Counter(
            "demur_decisions",
            "Recorded decisions.",
            ["deployment", "certificate", "policy", "decision", "reason"],
        )
        # Cached, since looking up a labelled series costs more than incrementing it.
        self.get_request_counter = functools.cache(requests.labels)
        self.get_latency_histogram = functools.cache(latency.labels)
        self.get_decision_counter = functools.cache(decisions.labels)
        self.audit_commit_seconds = Histogram(
            "demur_audit_commit_seconds",
            "Time to commit a group of decisions.",
            buckets=_LATENCY_BUCKETS_S,
        )
        self.waiting_images = Gauge(
            "demur_waiting_images", "Images in flight.", multiprocess_mode="sum"
        )
        self.ready_workers = Gauge(
            "demur_ready_workers", "Workers that are ready.", multiprocess_mode="sum"
        )
        self.deployment_unready_workers = Gauge(
            "demur_deployment_unready_workers",
            "Workers that cannot load the deployment's model or certificate.",
            ["deployment"],
            multiprocess_mode="sum",
        )
        Counter("demur_worker_starts", "Starts of worker processes, restarts included.").inc()

    @staticmethod
    def render_exposition() -> bytes:
        """Return the metrics of all workers in the Prometheus text format."""
        registry = CollectorRegistry()
        MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        return generate_latest(registry)
