"""Assigns the images of a batch of decisions to sampling units, and tracks every group's size."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from demur_calibration.certificate import Certificate
from demur_calibration.monitoring.scope import PauseReason
from demur_calibration.policy import Policy
from demur_service.monitoring.audit_sampler import AuditSampler
from demur_service.storage import audit_samples, image_groups, monitor_runs
from demur_service.storage.audit_samples import UnitMember
from demur_service.storage.database import Connection
from demur_service.storage.image_groups import ImageGroup
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.schema import format_timestamp

type CertificateGetter = Callable[[str], Certificate]
"""Returns a registered certificate by its id."""


@dataclass(frozen=True, slots=True)
class Arrival:
    """The fields of a decision that sampling needs."""

    sequence: int
    at: str
    key_id: str
    run_key: RunKey
    image: str
    """The image's deduplication key."""
    group_hash: str | None
    was_drifted: bool
    """Whether its key was drifted before its request."""

    @property
    def unit(self) -> str:
        return self.group_hash or self.image


@dataclass(frozen=True, slots=True)
class UnitSpan:
    """The sequence of a unit's first image, and the time after which no image joins it."""

    start: int
    end: str
    began_drifted: bool


@dataclass(slots=True)
class _RunTraffic:
    """What one batch shows of one policy's traffic. Each value is the latest such arrival."""

    last_arrival: Arrival
    by_group_hash: dict[str, Arrival] = field(default_factory=dict)
    by_pause_reason: dict[PauseReason, Arrival] = field(default_factory=dict)


class UnitAssigner:
    """For one batch: call `assign_units`, and then `store` under the write lock."""

    def __init__(self, sampler: AuditSampler, get_certificate: CertificateGetter) -> None:
        self._sampler = sampler
        self._get_certificate = get_certificate
        self._window = timedelta(seconds=sampler.settings.group_window_s)
        self._groups: dict[tuple[RunKey, str], ImageGroup] = {}
        self._stored_group_keys: set[tuple[RunKey, str]] = set()
        self._stored_member_keys: set[bytes] = set()
        self._new_member_keys: set[bytes] = set()
        self._traffic: dict[RunKey, _RunTraffic] = {}

    def assign_units(
        self, connection: Connection, arrivals: Sequence[Arrival]
    ) -> dict[int, UnitSpan]:
        """The unit of each sampled image, by sequence. Repeats and late images are not sampled."""
        self._load_groups(connection, arrivals)
        sampled = {arrival.sequence: arrival for arrival in arrivals if self._is_sampled(arrival)}
        images_by_unit = defaultdict(list)
        for arrival in sampled.values():
            images_by_unit[arrival.unit].append(arrival.image)
        members = audit_samples.find_members(connection, images_by_unit)
        spans = {}
        for arrival in arrivals:
            member = UnitMember(*arrival.run_key, arrival.unit, arrival.image)
            if member in members:
                continue
            span = self._add_to_group(arrival) if arrival.group_hash else self._add_single(arrival)
            if span and arrival.sequence in sampled:
                members.add(member)
                self._record_arrival(arrival)
                spans[arrival.sequence] = span
        return spans

    def store(self, connection: Connection) -> None:
        """Store the groups, and record the batch's traffic in each policy's run."""
        new_groups = [g for key, g in self._groups.items() if key not in self._stored_group_keys]
        image_groups.insert_groups(connection, new_groups)
        stored_groups = [self._groups[key] for key in self._stored_group_keys]
        image_groups.update_group_sizes(connection, stored_groups)
        image_groups.insert_member_keys(connection, self._new_member_keys)
        for run_key, traffic in self._traffic.items():
            self._update_run(connection, run_key, traffic)

    def _load_groups(self, connection: Connection, arrivals: Sequence[Arrival]) -> None:
        keys = {(each.run_key, each.group_hash) for each in arrivals if each.group_hash}
        for group in image_groups.list_groups(connection, {group_hash for _, group_hash in keys}):
            if (key := (group.run_key, group.group_hash)) in keys:
                self._groups[key] = group
        self._stored_group_keys = set(self._groups)
        member_keys = {
            stored.compute_member_key(arrival.image)
            for arrival in arrivals
            if (stored := self._groups.get((arrival.run_key, arrival.unit)))
            and not stored.is_sampled
        }
        self._stored_member_keys = image_groups.find_member_keys(connection, member_keys)

    def _is_sampled(self, arrival: Arrival) -> bool:
        """A group is sampled at its first image, so that a new audit rate cannot truncate it."""
        group = self._groups.get((arrival.run_key, arrival.unit))
        return group.is_sampled if group else self._sampler.is_sampled(arrival.unit)

    def _add_single(self, arrival: Arrival) -> UnitSpan:
        if self._get_policy(arrival.run_key).unit != "image":
            self._record_arrival(arrival).by_pause_reason["ungrouped_images"] = arrival
        return UnitSpan(arrival.sequence, arrival.at, arrival.was_drifted)

    def _add_to_group(self, arrival: Arrival) -> UnitSpan | None:
        """None for a repeat or a late image."""
        key = (arrival.run_key, arrival.unit)
        if key not in self._groups:
            self._groups[key] = ImageGroup(
                group_hash=arrival.unit,
                deployment=arrival.run_key.deployment,
                certificate=arrival.run_key.certificate,
                policy=arrival.run_key.policy,
                first_sequence=arrival.sequence,
                starts_at=arrival.at,
                ends_at=format_timestamp(datetime.fromisoformat(arrival.at) + self._window),
                is_sampled=self._sampler.is_sampled(arrival.unit),
                began_drifted=arrival.was_drifted,
            )
        group = self._groups[key]
        # The members of a sampled group are in the review queue instead.
        member_key = None if group.is_sampled else group.compute_member_key(arrival.image)
        if member_key in self._stored_member_keys or member_key in self._new_member_keys:
            return None
        traffic = self._record_arrival(arrival)
        if arrival.at > group.ends_at:
            traffic.by_pause_reason["late_images"] = arrival
            return None
        if member_key:
            self._new_member_keys.add(member_key)
        group.image_count += 1
        traffic.by_group_hash[group.group_hash] = arrival
        return UnitSpan(group.first_sequence, group.ends_at, group.began_drifted)

    def _record_arrival(self, arrival: Arrival) -> _RunTraffic:
        if arrival.run_key not in self._traffic:
            self._traffic[arrival.run_key] = _RunTraffic(arrival)
        traffic = self._traffic[arrival.run_key]
        traffic.last_arrival = arrival
        return traffic

    def _update_run(self, connection: Connection, run_key: RunKey, traffic: _RunTraffic) -> None:
        run = monitor_runs.ensure_run(connection, run_key)
        # The evidence of a suspended run is kept as the record of its cause.
        if run.is_suspended or traffic.last_arrival.sequence <= run.started_after:
            return
        monitor, window_s = (
            run.load_monitor(self._get_policy(run_key)),
            self._window.total_seconds(),
        )
        previous_scope = monitor.scope.model_copy(deep=True)
        audit_rate = self._sampler.settings.audit_rate
        monitor.record_audit_rate(audit_rate, _parse_time(traffic.last_arrival.at))
        for group_hash, arrival in traffic.by_group_hash.items():
            group = self._groups[run_key, group_hash]
            if group.first_sequence > run.started_after:
                started_at, until = _parse_time(group.starts_at), _parse_time(arrival.at) + window_s
                monitor.record_group(group.image_count, started_at, until, arrival.key_id)
        for reason, arrival in traffic.by_pause_reason.items():
            if arrival.sequence > run.started_after:
                monitor.pause(reason, _parse_time(arrival.at) + window_s, arrival.key_id)
        if monitor.scope != previous_scope:
            monitor_runs.save_monitor(connection, run, monitor, run.position)

    def _get_policy(self, run_key: RunKey) -> Policy:
        return self._get_certificate(run_key.certificate).policies[run_key.policy]


def _parse_time(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
