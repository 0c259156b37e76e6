"""Audit sampling, which is unpredictable to callers and identical on every replica."""

import hashlib
from dataclasses import dataclass
from typing import Self

from demur_service.schemas.monitoring import MonitoringSettings
from demur_service.storage.database import Connection
from demur_service.storage.monitoring_settings import load_sampling_secret, load_settings


def get_deduplication_key(decision_id: str, image_sha256: str, confidence: float | None) -> str:
    """The key that repeats of an image share.

    An image without a score is never a repeat, because identical blank tiles do recur.
    """
    return decision_id if confidence is None else image_sha256


@dataclass(frozen=True)
class AuditSampler:
    """Samples every unit with the same probability, whatever its score. Groups stay whole."""

    key: bytes
    settings: MonitoringSettings

    @classmethod
    def load(cls, connection: Connection) -> Self:
        """The sampler for the current settings."""
        key = hashlib.sha256(f"audit {load_sampling_secret(connection)}".encode()).digest()
        return cls(key, load_settings(connection))

    def is_sampled(self, unit: str) -> bool:
        """`unit` is the hash of the image's group, or else its deduplication key."""
        digest = hashlib.blake2b(unit.encode(), key=self.key, digest_size=8).digest()
        return int.from_bytes(digest) < self.settings.audit_rate * 2**64
