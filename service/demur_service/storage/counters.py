"""Counters by the minute and by the hour, summed over all replicas."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from itertools import groupby

import sqlalchemy as sa

from demur_calibration.monitoring.drift import count_decisions
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.schema import tallies

RETENTION_DAYS = 31
LATENCY_SERIES = "latency"
SUSPENDED_KEY = "suspended"
RECENT_DECISION_COUNT = 1000
MINUTES_PER_HOUR = 60
_RECENT_MINUTES = 7 * 24 * MINUTES_PER_HOUR
_RETENTION_MINUTES_BY_SPAN = {
    1: _RECENT_MINUTES,
    MINUTES_PER_HOUR: RETENTION_DAYS * 24 * MINUTES_PER_HOUR,
}

# SQLite and PostgreSQL share this syntax, but SQLAlchemy has a separate construct for each.
_UPSERT = sa.text(
    "INSERT INTO tallies (span, minute, series, mark, count) "
    "VALUES (:span, :minute, :series, :key, :count) "
    "ON CONFLICT (span, minute, series, mark) DO UPDATE SET count = tallies.count + excluded.count"
)
_DELETE_EXPIRED = tallies.delete().where(
    tallies.c.span == sa.bindparam("of_span"), tallies.c.minute < sa.bindparam("oldest")
)


def get_current_minute() -> int:
    """Minutes since the epoch."""
    return int(time.time() // 60)


def parse_minute(at: str) -> int:
    """The stored timestamp `at`, in minutes since the epoch."""
    return _parse_truncated_timestamp(at[: len("2000-01-01T00:00")])


@functools.lru_cache(1)
def _parse_truncated_timestamp(text: str) -> int:
    return int(datetime.fromisoformat(f"{text}Z").timestamp() // 60)


def format_series_name(run_key: RunKey) -> str:
    """The name of the series that counts a policy's decisions in a deployment."""
    prefix = "" if run_key.deployment == DEFAULT_DEPLOYMENT else f"{run_key.deployment}:"
    return f"{prefix}{run_key.certificate}/{run_key.policy}"


def parse_series_name(series: str) -> RunKey:
    """The inverse of `format_series_name`."""
    prefix, _, policy = series.partition("/")
    deployment, _, certificate = prefix.rpartition(":")
    return RunKey(deployment or DEFAULT_DEPLOYMENT, certificate, policy)


def add_counts(connection: sa.Connection, counts: Mapping[tuple[str, int, str], int]) -> None:
    """Add `counts`, keyed by series, minute and counter key, and delete expired counters."""
    rows = [
        {"span": span, "minute": minute - minute % span, "series": series, "key": key, "count": n}
        for span in _RETENTION_MINUTES_BY_SPAN
        for (series, minute, key), n in counts.items()
    ]
    if rows:
        connection.execute(_UPSERT, rows)
        for span, retention_minutes in _RETENTION_MINUTES_BY_SPAN.items():
            oldest = get_current_minute() - retention_minutes
            connection.execute(_DELETE_EXPIRED, {"of_span": span, "oldest": oldest})


def get_recent_counts(connection: sa.Connection, series: str) -> Counter[str]:
    """The sum over the fewest latest minutes, within a week, with RECENT_DECISION_COUNT."""
    query = (
        sa.select(tallies.c.minute, tallies.c.mark, tallies.c["count"])
        .where(tallies.c.span == 1, tallies.c.series == series)
        .where(tallies.c.minute > get_current_minute() - _RECENT_MINUTES)
        .order_by(tallies.c.minute.desc())
    )
    counts: Counter[str] = Counter()
    with connection.execute(query.execution_options(yield_per=500)) as rows:
        for _, minute_rows in groupby(rows, lambda row: row.minute):
            counts.update({key: count for _, key, count in minute_rows})
            if count_decisions(counts) >= RECENT_DECISION_COUNT:
                break
    return counts


def get_counts_by_step(
    connection: sa.Connection, first_minute: int, step_minutes: int
) -> dict[int, dict[str, Counter[str]]]:
    """The counts since `first_minute`, by the index of the step and then by series."""
    span = 1 if step_minutes % MINUTES_PER_HOUR else MINUTES_PER_HOUR
    step = ((tallies.c.minute - first_minute) // step_minutes).label("step")
    query = (
        sa.select(step, tallies.c.series, tallies.c.mark, sa.func.sum(tallies.c["count"]))
        .where(tallies.c.span == span, tallies.c.minute >= first_minute)
        .group_by(sa.literal_column("step"), tallies.c.series, tallies.c.mark)
    )
    steps: dict[int, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for step_index, series, key, count in connection.execute(query):
        steps[step_index][series][key] = int(count)
    return steps
