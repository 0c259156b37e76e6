"""Volume, abstention rate, latency and drift over time."""

import math
from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime
from itertools import pairwise

from prometheus_client import Histogram

from demur_calibration.monitoring.drift import ACCEPTED_KEYS, count_decisions, measure_drift
from demur_service.monitoring.sampling import CertificateGetter
from demur_service.schemas.monitoring import TimeSeries, TimeSeriesPoint
from demur_service.storage import counters
from demur_service.storage.database import Database


def get_bucket_counts(histogram: Histogram) -> Counter[str]:
    """The non-cumulative count of each bucket, keyed by its bounds, such as `0.005 0.01`."""
    samples = (sample for metric in histogram.collect() for sample in metric.samples)
    cumulative = [(s.labels["le"], int(s.value)) for s in samples if "le" in s.labels]
    buckets = pairwise([("0", 0), *cumulative])
    return Counter({f"{low} {high}": total - below for (low, below), (high, total) in buckets})


def estimate_quantile_s(counts: Counter[str], probability: float) -> float | None:
    """A quantile of `get_bucket_counts`, interpolated linearly; None without observations."""
    rank = probability * counts.total()
    for bucket in sorted(+counts, key=lambda name: float(name.split()[0])):
        if rank <= counts[bucket]:
            low_s, high_s = map(float, bucket.split())
            width_s = high_s - low_s if math.isfinite(high_s) else 0
            return low_s + width_s * rank / counts[bucket]
        rank -= counts[bucket]
    return None


def build_time_series(
    database: Database,
    get_certificate: CertificateGetter,
    deployment: str,
    hours: int,
    step_minutes: int,
    policy: str | None,
) -> TimeSeries:
    """The last `hours` of `deployment`, in steps of `step_minutes`, for one `policy` or for all.

    Latency is that of the whole service, whose workers the deployments share.
    """
    step_count = math.ceil(60 * hours / step_minutes)
    first_minute = (counters.get_current_minute() // step_minutes - step_count + 1) * step_minutes
    with database.read() as connection:
        counts = counters.get_counts_by_step(connection, first_minute, step_minutes)
    points = [
        _build_point(
            first_minute + i * step_minutes, counts.get(i, {}), get_certificate, deployment, policy
        )
        for i in range(step_count)
    ]
    return TimeSeries(step_minutes=step_minutes, points=points)


def _build_point(
    minute: int,
    counts_by_series: Mapping[str, Counter[str]],
    get_certificate: CertificateGetter,
    selected_deployment: str,
    selected_policy: str | None,
) -> TimeSeriesPoint:
    total: Counter[str] = Counter()
    drifts = []
    for series, counts in counts_by_series.items():
        if series == counters.LATENCY_SERIES:
            continue
        deployment, certificate, policy = counters.parse_series_name(series)
        if deployment == selected_deployment and selected_policy in (None, policy):
            total += counts
            drifts.append(measure_drift(get_certificate(certificate), policy, counts))
    decision_count = count_decisions(total)
    accepted_count = sum(total[key] for key in ACCEPTED_KEYS) - total[counters.SUSPENDED_KEY]
    latency_counts = counts_by_series.get(counters.LATENCY_SERIES, Counter())
    return TimeSeriesPoint(
        at=datetime.fromtimestamp(60 * minute, UTC),
        decisions=decision_count,
        abstention_rate=1 - accepted_count / decision_count if decision_count else None,
        latency_p50_s=estimate_quantile_s(latency_counts, 0.5),
        latency_p95_s=estimate_quantile_s(latency_counts, 0.95),
        latency_p99_s=estimate_quantile_s(latency_counts, 0.99),
        drift=max((drift.shift for drift in drifts if drift.shift is not None), default=None),
        drifted=any(drift.status == "shifted" for drift in drifts),
    )
