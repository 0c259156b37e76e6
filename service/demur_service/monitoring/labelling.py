"""Records labels in the audit log, and applies them from there to the queued images."""

from collections.abc import Sequence

from demur_core.errors import ConflictError, IdempotencyKeyReusedError
from demur_core.ids import generate_id
from demur_service.monitoring.feedback import FEEDBACK_KIND, format_label, parse_label
from demur_service.schemas.reviews import Feedback, FeedbackResponse
from demur_service.storage import audit_log, log_cursor, monitor_runs
from demur_service.storage.database import Connection, Database
from demur_service.storage.labels import (
    LabelRecord,
    LabelState,
    load_label_states,
    save_label_states,
)
from demur_service.storage.log_cursor import PendingRecord
from demur_service.storage.trusted_keys import get_trusted_key_ids


def submit_label(
    database: Database,
    feedback: Feedback,
    label: LabelRecord,
    labels: tuple[str, str],
    key_id: str,
    idempotency_hash: str | None,
) -> FeedbackResponse:
    """Append a label to the audit log. On an error, nothing is recorded.

    Args:
        database: The service's database.
        feedback: The request.
        label: The validated form of `feedback`.
        labels: The model's class names.
        key_id: The sender's API key.
        idempotency_hash: Identifies retries of the request.

    Raises:
        ConflictError: The image's current label is not `feedback.previous_label`.
        IdempotencyKeyReusedError: `idempotency_hash` belongs to a different label.
    """
    body = label.model_dump_json()
    entry = audit_log.AuditEntry(generate_id(), FEEDBACK_KIND, key_id, body, idempotency_hash)
    replaced_label = None
    with database.transaction() as connection:
        [record] = audit_log.append_entries(connection, [entry])  # Takes the write lock.
        if record.body != entry.body:
            raise IdempotencyKeyReusedError()
        is_ignored = label.by_client and key_id not in get_trusted_key_ids(connection)
        is_retry = record.id != entry.id
        if not (is_retry or label.by_client):
            current = _get_current_label(connection, label.sequence, record.sequence)
            if current and not current.agrees_with(label):
                _check_previous_label(feedback, current, labels)
                replaced_label = format_label(current.truth, labels)
    fields = {"id": feedback.id, "label": feedback.label, "at": record.at}
    return FeedbackResponse.model_validate(
        fields | {"ignored": is_ignored, "replaced_label": replaced_label}
    )


def apply_labels(connection: Connection, records: Sequence[PendingRecord]) -> None:
    """Apply feedback `records` in order, and replay each monitor whose input changed.

    Labels of images that are not queued stay in the log only. The caller holds the write lock.
    """
    if not records:
        return
    labels = [LabelRecord.model_validate_json(record.body) for record in records]
    states = load_label_states(connection, {label.sequence for label in labels})
    previous = {sequence: (state.label, state.was_unknown) for sequence, state in states.items()}
    trusted_key_ids = get_trusted_key_ids(connection)
    for label, record in zip(labels, records, strict=True):
        if label.sequence in states:
            _apply_label(states[label.sequence], label, record, trusted_key_ids)
    save_label_states(connection, list(states.values()))
    for state in states.values():
        old_label, was_unknown = previous[state.sequence]
        if not (state.unit_start and old_label and state.label):
            continue
        if not old_label.agrees_with(state.label) or was_unknown != state.was_unknown:
            monitor_runs.reset_run_after_correction(connection, state.run_key, state.unit_start)


def _get_current_label(
    connection: Connection, decision_sequence: int, before_sequence: int
) -> LabelRecord | None:
    """A queued image's label, with the unconsumed records before `before_sequence` applied."""
    state = load_label_states(connection, [decision_sequence]).get(decision_sequence)
    if state is None:
        return None
    trusted_key_ids = get_trusted_key_ids(connection)
    for record in log_cursor.list_pending_records(connection, FEEDBACK_KIND, before_sequence):
        label = LabelRecord.model_validate_json(record.body)
        if label.sequence == decision_sequence:
            _apply_label(state, label, record, trusted_key_ids)
    return state.label


def _apply_label(
    state: LabelState, label: LabelRecord, record: PendingRecord, trusted_key_ids: frozenset[str]
) -> None:
    """The last label counts, but a client, which saw the answer, does not overrule a reviewer."""
    current = state.label
    if label.by_client and record.actor not in trusted_key_ids:
        state.ignored_key, state.ignored_label = record.actor, label
    elif not (label.by_client and current and not current.by_client):
        if current and not current.agrees_with(label):
            state.withdrawn_count += 1
            state.was_unknown |= current.truth is None
        state.label, state.labelled_by, state.labelled_at = label, record.actor, record.at


def _check_previous_label(
    feedback: Feedback, current: LabelRecord, labels: tuple[str, str]
) -> None:
    if "previous_label" not in feedback.model_fields_set:
        return
    if not feedback.previous_label or parse_label(feedback.previous_label, labels) != current.truth:
        detail = (
            f"This image already has the label `{format_label(current.truth, labels)}`. "
            "To replace it, send that as `previous_label`."
        )
        raise ConflictError(detail, code="label_conflict")
