"""Prometheus gauges for the guarantees of each deployment's active certificate."""

import time
from collections.abc import Callable, Sequence

from prometheus_client import Gauge

from demur_service.schemas.monitoring import GuaranteeStatus, GuaranteeStatusList

_LABEL_NAMES = ("deployment", "certificate", "policy")
_GAUGE_SPECS: dict[str, tuple[str, Callable[[GuaranteeStatus], float]]] = {
    "demur_guarantee_suspended": ("1 while suspended.", lambda s: s.status == "suspended"),
    "demur_monitor_paused": (
        "1 while the monitor has no valid test of some target.",
        lambda s: s.monitoring == "paused",
    ),
    "demur_guarantee_evidence": (
        "The e-value against the policy, as a fraction of the alarm threshold.",
        lambda s: s.evidence / s.alarm_at,
    ),
    "demur_audit_waiting_cases": (
        "Sampled images that the monitor has not observed.",
        lambda s: s.waiting_cases,
    ),
    "demur_audit_unlabelled_cases": ("Sampled images with no label.", lambda s: s.unlabelled_cases),
    "demur_audit_waiting_seconds": (
        "The age of the image whose label the monitor waits for.",
        lambda s: time.time() - s.unlabelled_since.timestamp() if s.unlabelled_since else 0,
    ),
    "demur_drifted": ("1 while any API key is drifted.", lambda s: bool(s.drifted_keys)),
    "demur_drifted_keys": ("API keys that are drifted.", lambda s: len(s.drifted_keys)),
    "demur_traffic_shifted": (
        "1 while a traffic indicator differs from the calibration data.",
        lambda s: s.drift.status == "shifted",
    ),
    "demur_drift_shift": ("The largest change in an indicator.", lambda s: s.drift.shift or 0),
}


class MonitoringGauges:
    """Gauges labelled by deployment, certificate and policy, and the lag of the log consumer."""

    def __init__(self) -> None:
        self.lag_s = Gauge(
            "demur_watch_lag_seconds",
            "The age of the oldest audit record that monitoring has not consumed.",
            multiprocess_mode="mostrecent",
        )
        self._gauges = [
            (Gauge(name, text, _LABEL_NAMES, multiprocess_mode="mostrecent"), getter)
            for name, (text, getter) in _GAUGE_SPECS.items()
        ]
        self._previous_labels: set[tuple[str, str, str]] = set()

    def update(self, active: Sequence[GuaranteeStatusList]) -> None:
        """Set the gauges of `active`, and zero those of previous certificates to end alerts."""
        statuses = {
            (each.deployment, each.certificate, status.policy): status
            for each in active
            for status in each.guarantees
        }
        for labels in self._previous_labels | statuses.keys():
            for gauge, get_value in self._gauges:
                gauge.labels(*labels).set(get_value(statuses[labels]) if labels in statuses else 0)
        self._previous_labels = set(statuses)
