"""Adds the images of recorded decisions to the site samples that are sampling."""

import asyncio
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial

from demur_core.errors import DemurError
from demur_core.score import Score
from demur_scoring.network_input import encode_network_input
from demur_scoring.scorer import Scorer
from demur_service.logging_config import log
from demur_service.monitoring.review_images import run_decoder
from demur_service.schemas.decisions import DecisionAuditRecord
from demur_service.storage import site_samples
from demur_service.storage.audit_log import AuditRecord
from demur_service.storage.database import Database
from demur_service.storage.site_samples import Member, SiteSampleRecord


def build_member(record: AuditRecord, body: DecisionAuditRecord, score: Score) -> Member:
    """Return the decision in `record`, which has `score`, as a site sample would store it."""
    # Blank tiles do recur, so they are never repeats. A drifted or suspended response hides that.
    image = record.id if score.reason == "blank" else body.image_sha256
    return Member(record.sequence, record.id, record.at, image, body.group_hash)


class SiteCollector:
    """Selection depends on a keyed hash of the unit and on arrival order, never on a score."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._closed_ids: set[str] = set()

    def find_sample(
        self, samples: Sequence[SiteSampleRecord], key_id: str, model: str
    ) -> SiteSampleRecord | None:
        """Return the one of `samples` that takes the images that `key_id` sends to `model`."""
        for sample in samples:
            is_match = sample.key_id in (None, key_id) and sample.model == model
            if is_match and sample.id not in self._closed_ids:
                return sample
        return None

    async def collect(
        self, sample: SiteSampleRecord, scorer: Scorer, candidates: Mapping[Member, bytes]
    ) -> set[str]:
        """Add the selected `candidates`, with their files, to `sample`, and return their ids.

        The decisions are recorded already, so a failure is logged and not raised.
        """
        files = {
            member: file for member, file in candidates.items() if _is_selected(sample, member)
        }
        if not files:
            return set()
        try:
            # Checked again under the write lock; this avoids decoding images that are not taken.
            members = await asyncio.to_thread(self._select_admissible, sample.id, list(files))
            encode = partial(encode_network_input, scorer)
            inputs = {member: await run_decoder(encode, files[member]) for member in members}
            if inputs:
                members = await asyncio.to_thread(
                    site_samples.add_members, self._database, sample.id, inputs
                )
        except (OSError, DemurError) as error:
            log.error("images were not added to the site sample %s: %s", sample.id, error)
            return set()
        return {member.id for member in members}

    def _select_admissible(self, sample_id: str, members: Sequence[Member]) -> list[Member]:
        with self._database.read() as connection:
            sample = site_samples.get_sample(connection, sample_id)
            if not sample.is_sampling:
                self._closed_ids.add(sample_id)
            return site_samples.select_admissible(connection, sample, members)[0]


def _is_selected(sample: SiteSampleRecord, member: Member) -> bool:
    unit = member.group_hash if sample.is_grouped else member.image
    if unit is None:
        return False
    digest = hashlib.blake2b(unit.encode(), key=sample.secret.encode(), digest_size=8).digest()
    return int.from_bytes(digest) < sample.rate * 2**64
