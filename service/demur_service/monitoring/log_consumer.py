"""Consumes the audit log, so that sampling, queueing and counting add no latency to a request."""

from collections import Counter
from typing import Any

from pydantic_core import from_json

from demur_calibration.monitoring.drift import ACCEPTED_KEYS, get_counter_keys
from demur_service.monitoring.audit_sampler import AuditSampler, get_deduplication_key
from demur_service.monitoring.feedback import FEEDBACK_KIND
from demur_service.monitoring.labelling import apply_labels
from demur_service.monitoring.sampling import Arrival, CertificateGetter, UnitAssigner
from demur_service.schemas.decisions import DECISION_KIND
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.storage import counters, log_cursor
from demur_service.storage.database import Connection, Database
from demur_service.storage.log_cursor import PendingRecord
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.reviews import NewReview, insert_reviews

# Few enough that the write lock is held for milliseconds.
BATCH_RECORDS = 2000


def consume_audit_batch(database: Database, get_certificate: CertificateGetter) -> bool:
    """Consume the next records, exactly once even if several workers try.

    Returns:
        Whether the end of the log was reached.
    """
    with database.read() as connection:
        position = log_cursor.get_position(connection)
        records = log_cursor.list_records_after(connection, position, BATCH_RECORDS)
        if not records:
            return True
        batch = _DecisionBatch(AuditSampler.load(connection), get_certificate)
    for record in records:
        if record.kind == DECISION_KIND:
            batch.add_decision(record)
    with database.read() as connection:
        batch.build_reviews(connection)
    with database.write() as connection:
        if not log_cursor.advance_position(connection, position, records[-1].sequence):
            return False
        batch.store(connection)
        apply_labels(connection, [record for record in records if record.kind == FEEDBACK_KIND])
    return len(records) < BATCH_RECORDS


class _DecisionBatch:
    def __init__(self, sampler: AuditSampler, get_certificate: CertificateGetter) -> None:
        self._assigner = UnitAssigner(sampler, get_certificate)
        self._get_certificate = get_certificate
        self._counts: Counter[tuple[str, int, str]] = Counter()
        self._decisions: list[tuple[Arrival, dict[str, Any], int | None]] = []
        self._reviews: list[NewReview] = []

    def add_decision(self, record: PendingRecord) -> None:
        # Not validated: the service wrote it, and this loop must keep up with all workers.
        body = from_json(record.body)
        response = body["response"]
        guarantee, confidence = response["guarantee"], response["confidence"]
        y_pred = None if confidence is None else body["y_pred"]
        certificate, policy = guarantee["certificate"], guarantee["policy"]
        run_key = RunKey(response.get("deployment", DEFAULT_DEPLOYMENT), certificate, policy)
        series, minute = counters.format_series_name(run_key), counters.parse_minute(record.at)
        for key in get_counter_keys(self._get_certificate(certificate), policy, y_pred, confidence):
            self._counts[series, minute, key] += 1
            if response["abstained"] and key in ACCEPTED_KEYS:
                self._counts[series, minute, counters.SUSPENDED_KEY] += 1
        image = get_deduplication_key(response["id"], body["image_sha256"], confidence)
        arrival = Arrival(
            record.sequence,
            record.at,
            record.actor,
            run_key,
            image,
            body["group_hash"],
            body.get("was_drifted", False),
        )
        self._decisions.append((arrival, response, y_pred))

    def build_reviews(self, connection: Connection) -> None:
        spans = self._assigner.assign_units(connection, [item[0] for item in self._decisions])
        for arrival, response, y_pred in self._decisions:
            span = spans.get(arrival.sequence)
            if not (span or response["abstained"]):
                continue
            review = NewReview(
                arrival.sequence,
                response["id"],
                arrival.at,
                *arrival.run_key,
                response["reference"],
            )
            if span:
                review = review._replace(
                    image=arrival.image,
                    unit=arrival.unit,
                    unit_start=span.start,
                    unit_end=span.end,
                    began_drifted=span.began_drifted,
                    y_pred=y_pred,
                    confidence=response["confidence"],
                )
            self._reviews.append(review)

    def store(self, connection: Connection) -> None:
        counters.add_counts(connection, self._counts)
        insert_reviews(connection, self._reviews)
        self._assigner.store(connection)
