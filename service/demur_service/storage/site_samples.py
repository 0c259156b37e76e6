"""Site samples, their images, and the labels that they wait for."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import sqlalchemy as sa

from demur_calibration.site_design import SiteDesign
from demur_core.errors import ConflictError, NotFoundError
from demur_core.ids import generate_id
from demur_service.schemas.site_samples import LabelProgress
from demur_service.storage.api_keys import check_actor_is_active
from demur_service.storage.audit_log import record_event
from demur_service.storage.database import Database
from demur_service.storage.labels import IS_UNKNOWN, count_rows, parse_label_record
from demur_service.storage.reviews import select_unlabelled
from demur_service.storage.schema import (
    format_timestamp,
    image_groups,
    review_images,
    reviews,
    site_sample_images,
    site_samples,
)

_MAX_LISTED_SAMPLES = 50
_INPUT_SUFFIX = ".input"
_MEMBERS = site_sample_images
_RECORD_COLUMNS = [
    column for column in site_samples.c if column.name not in ("scores", "ood_check")
]
_SELECT_RECORDS = sa.select(*_RECORD_COLUMNS, site_samples.c.scores.is_not(None).label("is_scored"))

IS_AWAITED = reviews.c.sequence.in_(sa.select(_MEMBERS.c.sequence).where(sa.text("is_awaited")))
"""True for the rows of `reviews` whose label an unfinished site sample needs."""


@dataclass(frozen=True)
class SiteSampleRecord:
    """A row of `schema.site_samples`, without its scores."""

    id: str
    created_at: str
    deployment: str
    key_id: str | None
    model: str
    design: SiteDesign
    rate: float
    secret: str
    window_s: float
    unit_count: int
    closes_at: str | None
    job: str | None
    ended_at: str | None
    activated_in: str | None
    is_scored: bool

    @property
    def is_grouped(self) -> bool:
        return self.design.options.unit is None

    @property
    def is_sampling(self) -> bool:
        return not self.ended_at and (not self.closes_at or format_timestamp() < self.closes_at)


class Member(NamedTuple):
    """A sampled image. `schema.site_sample_images` describes the fields."""

    sequence: int
    id: str
    at: str
    image: str
    group_hash: str | None


class MemberSummary(NamedTuple):
    image_count: int
    first_at: str | None
    has_repeated_group: bool


def create_sample(
    database: Database,
    actor: str,
    *,
    deployment: str,
    key_id: str | None,
    model: str,
    design: SiteDesign,
    rate: float,
    window_s: float,
) -> str:
    """Start a sample, and return its id. Raises ConflictError if that traffic is being sampled."""
    fields = {"id": generate_id(), "deployment": deployment, "key_id": key_id, "model": model}
    fields_with_rate = fields | {"rate": rate, "window_s": window_s}
    with database.write(increment_revision=True) as connection:
        check_actor_is_active(connection, actor)
        for other in list_sampling(connection, deployment):
            if None in (key_id, other.key_id) or key_id == other.key_id:
                detail = f"The sample {other.id} is still sampling this traffic: cancel it first."
                raise ConflictError(detail, code="already_sampling")
        row = {"created_at": format_timestamp(), "secret": secrets.token_hex(16), "unit_count": 0}
        connection.execute(
            site_samples.insert(), {**fields_with_rate, **row, "design": design.model_dump_json()}
        )
        details = {**fields_with_rate, "design": design.model_dump(mode="json")}
        record_event(connection, "site_sample.started", actor, **details, store_images=True)
    return str(fields["id"])


def get_sample(connection: sa.Connection, sample_id: str) -> SiteSampleRecord:
    """Return a sample. Raises NotFoundError for an unknown `sample_id`."""
    records = _read_records(connection, _SELECT_RECORDS.where(site_samples.c.id == sample_id))
    if not records:
        raise NotFoundError("There is no site sample with this id.", code="unknown_site_sample")
    return records[0]


def list_samples(connection: sa.Connection) -> list[SiteSampleRecord]:
    """Return the latest samples, newest first."""
    query = _SELECT_RECORDS.order_by(site_samples.c.created_at.desc())
    return _read_records(connection, query.limit(_MAX_LISTED_SAMPLES))


def list_sampling(connection: sa.Connection, deployment: str) -> list[SiteSampleRecord]:
    """Return the samples that still take images from `deployment`."""
    query = _SELECT_RECORDS.where(
        site_samples.c.deployment == deployment, site_samples.c.ended_at.is_(None)
    )
    return [record for record in _read_records(connection, query) if record.is_sampling]


def select_admissible(
    connection: sa.Connection, sample: SiteSampleRecord, candidates: Sequence[Member]
) -> tuple[list[Member], int]:
    """Return the candidates that `sample` takes, in order, and its unit count with them.

    It takes no repeat of an image, no unit beyond its size, no group that began before it, and
    no image after its group's window.
    """
    if not sample.is_sampling:
        return [], sample.unit_count
    in_sample = _MEMBERS.c.sample == sample.id
    is_repeat = _MEMBERS.c.image.in_({candidate.image for candidate in candidates})
    images = set(connection.scalars(sa.select(_MEMBERS.c.image).where(in_sample, is_repeat)))
    group_hashes = {each.group_hash for each in candidates if each.group_hash and sample.is_grouped}
    start_by_group, earlier_groups = _load_groups(connection, sample, group_hashes)
    members, unit_count = [], sample.unit_count
    for candidate in candidates:
        if candidate.image in images or candidate.group_hash in earlier_groups:
            continue
        if started_at := start_by_group.get(candidate.group_hash):
            if candidate.at > _add_seconds(started_at, sample.window_s):
                continue
        elif unit_count < sample.design.units:
            unit_count += 1
            if sample.is_grouped:
                start_by_group[candidate.group_hash] = candidate.at
        else:
            continue
        images.add(candidate.image)
        members.append(candidate)
    return members, unit_count


def add_members(database: Database, sample_id: str, inputs: dict[Member, bytes]) -> list[Member]:
    """Store the admissible images with their network inputs, both or neither, and return them.

    Raises:
        DiskFullError: That would use the disk reserve.
    """
    database.check_disk_reserve(sum(map(len, inputs.values())))
    with database.write() as connection:
        sample, now = get_sample(connection, sample_id), format_timestamp()
        members, unit_count = select_admissible(connection, sample, list(inputs))
        if not members:
            return []
        connection.execute(
            _MEMBERS.insert(), [m._asdict() | {"sample": sample_id} for m in members]
        )
        rows = [{"id": m.id + _INPUT_SUFFIX, "stored_at": now, "png": inputs[m]} for m in members]
        connection.execute(review_images.insert(), rows)
        closes_at = sample.closes_at
        if not closes_at and unit_count == sample.design.units:
            closes_at = _add_seconds(now, sample.window_s if sample.is_grouped else 0)
        _update_sample(connection, sample_id, unit_count=unit_count, closes_at=closes_at)
    return members


def get_input_id(decision_id: str) -> str:
    """Return the id under which `review_images` holds a sampled image's network input."""
    return decision_id + _INPUT_SUFFIX


def list_members(connection: sa.Connection, sample_id: str) -> list[Member]:
    """Return a sample's images, in the order of the audit log."""
    query = sa.select(*_MEMBERS.c[Member._fields]).where(_MEMBERS.c.sample == sample_id)
    return list(map(Member._make, connection.execute(query.order_by(_MEMBERS.c.sequence))))


def summarize_members(connection: sa.Connection, sample_id: str) -> MemberSummary:
    """Count a sample's images."""
    group_hash, count = _MEMBERS.c.group_hash, sa.func.count
    query = sa.select(
        count(), sa.func.min(_MEMBERS.c.at), count(group_hash) > count(group_hash.distinct())
    )
    return MemberSummary._make(
        connection.execute(query.where(_MEMBERS.c.sample == sample_id)).one()
    )


def list_unqueued_ids(connection: sa.Connection, sample_id: str) -> set[str]:
    """Return the decision ids of the sampled images that are not in the review queue."""
    is_queued = sa.exists().where(reviews.c.sequence == _MEMBERS.c.sequence)
    query = sa.select(_MEMBERS.c.id).where(_MEMBERS.c.sample == sample_id, ~is_queued)
    return set(connection.scalars(query))


def store_scores(
    connection: sa.Connection,
    sample_id: str,
    scores: bytes,
    ood_check: str | None,
    required_sequences: Collection[int],
) -> None:
    """Store a sample's score table and check, mark the images to label, and expire its inputs."""
    _update_sample(connection, sample_id, scores=scores, ood_check=ood_check)
    statement = _MEMBERS.update().where(
        _MEMBERS.c.sample == sample_id, _MEMBERS.c.sequence == sa.bindparam("row_sequence")
    )
    rows = [{"row_sequence": sequence} for sequence in required_sequences]
    connection.execute(statement.values(is_awaited=True), rows)
    _expire_inputs(connection, sample_id)


def load_scores(connection: sa.Connection, sample_id: str) -> tuple[bytes, str | None]:
    """Return the `scores` and the `ood_check` that `store_scores` was given."""
    query = sa.select(site_samples.c.scores, site_samples.c.ood_check)
    scores, ood_check = connection.execute(query.where(site_samples.c.id == sample_id)).one()
    return scores, ood_check


def get_label_progress(connection: sa.Connection, sample_id: str) -> LabelProgress:
    """Count the labels that an unfinished sample needs, and those that it has."""
    count = sa.func.count
    query = _select_awaited(
        sample_id, count(), count(reviews.c.finding), count().filter(IS_UNKNOWN)
    )
    required, labelled, unknown = connection.execute(query).one()
    return LabelProgress(required=required, labelled=labelled, unknown=unknown)


def count_awaited(connection: sa.Connection, deployment: str | None) -> int:
    """Count the labels that site samples still need, in `deployment` unless that is None."""
    query = select_unlabelled(deployment, sampled_only=False).where(IS_AWAITED)
    return count_rows(connection, query.with_only_columns(reviews.c.sequence))


def load_labels(connection: sa.Connection, sample_id: str) -> dict[str, int | None]:
    """Return the class index of each labelled image by decision id; None for `unknown`."""
    rows = connection.execute(_select_awaited(sample_id, reviews.c.id, reviews.c.finding))
    return {row.id: label.truth for row in rows if (label := parse_label_record(row.finding))}


def set_job(database: Database, sample_id: str, job_id: str) -> None:
    """Record a sample's latest job."""
    with database.write() as connection:
        _update_sample(connection, sample_id, job=job_id)


def end_sample(database: Database, sample_id: str, actor: str, activated_in: str | None) -> None:
    """End a sample as activated in a deployment, or with None as cancelled. The first end stays."""
    with database.write(increment_revision=True) as connection:
        if get_sample(connection, sample_id).ended_at:
            return
        _update_sample(
            connection, sample_id, ended_at=format_timestamp(), activated_in=activated_in
        )
        is_awaited = (_MEMBERS.c.sample == sample_id) & _MEMBERS.c.is_awaited
        connection.execute(_MEMBERS.update().where(is_awaited).values(is_awaited=False))
        _expire_inputs(connection, sample_id)
        kind = "site_sample.activated" if activated_in else "site_sample.cancelled"
        record_event(connection, kind, actor, id=sample_id, deployment=activated_in)


def _load_groups(
    connection: sa.Connection, sample: SiteSampleRecord, group_hashes: set[str]
) -> tuple[dict[str | None, str], set[str]]:
    """Return when each sampled one of `group_hashes` began, and those that predate `sample`."""
    if not group_hashes:
        return {}, set()
    starts = (
        sa.select(_MEMBERS.c.group_hash, sa.func.min(_MEMBERS.c.at))
        .where(_MEMBERS.c.sample == sample.id, _MEMBERS.c.group_hash.in_(group_hashes))
        .group_by(_MEMBERS.c.group_hash)
    )
    earlier = sa.select(image_groups.c.group_hash).where(
        image_groups.c.group_hash.in_(group_hashes), image_groups.c.starts_at < sample.created_at
    )
    return dict(connection.execute(starts).all()), set(connection.scalars(earlier))


def _select_awaited(sample_id: str, *columns: Any) -> sa.Select[*tuple[Any, ...]]:
    members_with_labels = _MEMBERS.join(reviews, reviews.c.sequence == _MEMBERS.c.sequence)
    query = sa.select(*columns).select_from(members_with_labels)
    return query.where(_MEMBERS.c.sample == sample_id, _MEMBERS.c.is_awaited)


def _expire_inputs(connection: sa.Connection, sample_id: str) -> None:
    """Backdate the network inputs, so that the deletion of expired images erases them."""
    input_ids = sa.select(_MEMBERS.c.id + _INPUT_SUFFIX).where(_MEMBERS.c.sample == sample_id)
    statement = review_images.update().where(review_images.c.id.in_(input_ids))
    connection.execute(statement.values(stored_at=format_timestamp(datetime.fromtimestamp(0, UTC))))


def _update_sample(connection: sa.Connection, sample_id: str, **values: object) -> None:
    connection.execute(site_samples.update().where(site_samples.c.id == sample_id).values(**values))


def _read_records(connection: sa.Connection, query: sa.Select[Any]) -> list[SiteSampleRecord]:
    return [_build_record(**row) for row in connection.execute(query).mappings()]


def _build_record(design: str, **fields: Any) -> SiteSampleRecord:
    return SiteSampleRecord(design=SiteDesign.model_validate_json(design), **fields)


def _add_seconds(timestamp: str, seconds: float) -> str:
    return format_timestamp(datetime.fromisoformat(timestamp) + timedelta(seconds=seconds))
