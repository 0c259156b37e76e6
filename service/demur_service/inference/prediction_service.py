"""Scores images, applies a policy and records the decisions. Every protocol calls this."""

import hashlib
import hmac
from collections.abc import Awaitable, Sequence
from itertools import batched

from demur_calibration.decision import Decision, decide
from demur_calibration.monitoring.drift_test import Observation
from demur_core.errors import DemurError, IdempotencyKeyReusedError, sanitize_error
from demur_core.score import UNFAMILIAR
from demur_service import logging_config
from demur_service.inference.audit_writer import AuditWriter
from demur_service.inference.batcher import ScoredImage, ScoringQueue
from demur_service.inference.deployment_manager import Deployment
from demur_service.metrics import Metrics
from demur_service.monitoring import review_images
from demur_service.monitoring.audit_sampler import AuditSampler, get_deduplication_key
from demur_service.monitoring.site_collector import SiteCollector, build_member
from demur_service.schemas.decisions import DECISION_KIND, DecisionAuditRecord, PredictionInput
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.storage.audit_log import AuditEntry, AuditRecord
from demur_service.storage.database import Database
from demur_service.storage.drift_states import StreamKey, StreamUpdater

_CONTENDED_SLICE_SIZE = 16


class PredictionService:
    """Turns images into recorded decisions. `group_secret` is the HMAC key for group names."""

    def __init__(
        self,
        scoring_queue: ScoringQueue,
        audit_writer: AuditWriter,
        metrics: Metrics,
        database: Database,
        group_secret: str,
    ) -> None:
        self._scoring_queue = scoring_queue
        self._audit_writer = audit_writer
        self._metrics = metrics
        self._database = database
        self._group_secret = group_secret.encode()
        self._site_collector = SiteCollector(database)

    async def predict(
        self,
        deployment: Deployment,
        inputs: Sequence[PredictionInput],
        key_id: str,
        policy: str | None = None,
        idempotency_key: str | None = None,
    ) -> list[Decision | DemurError]:
        """Return each input's decision or error, in order, once the decisions are committed.

        Args:
            deployment: Answers the whole request.
            inputs: At least one image.
            key_id: The id of the caller's API key.
            policy: A policy of its certificate, or None for its default.
            idempotency_key: A retry with the same key returns the first decisions.

        Raises:
            BadInput: `policy` is unknown.
            QueueFullError: The key has too many images in flight.
            UnavailableError: The audit log cannot be written.
        """
        queue, policy = self._scoring_queue, deployment.resolve_policy_name(policy)
        outcomes = await queue.score_images(deployment.scorer, [item.image for item in inputs])
        # While other keys are active, a large batch must not block the loop or a commit for long.
        is_contended = len(inputs) > 1 and queue.activity.count_other_keys(key_id)
        slice_size = _CONTENDED_SLICE_SIZE if is_contended else len(inputs)
        results: list[Decision | DemurError] = []
        for indices in batched(range(len(inputs)), slice_size, strict=False):
            scored = {index: (inputs[index], outcomes[index]) for index in indices}
            results += await self._record_slice(deployment, policy, scored, key_id, idempotency_key)
        return results

    async def _record_slice(
        self,
        deployment: Deployment,
        policy: str,
        scored: dict[int, tuple[PredictionInput, ScoredImage | Exception]],
        key_id: str,
        idempotency_key: str | None,
    ) -> list[Decision | DemurError]:
        """Decide on `scored`, keyed by index in the request, and commit it in one transaction."""
        certificate, is_suspended = deployment.certificate, policy in deployment.suspended_policies
        results: dict[int, Decision | DemurError] = {}
        bodies: dict[int, DecisionAuditRecord] = {}
        observations: list[Observation] = []
        for index, (item, outcome) in scored.items():
            if isinstance(outcome, Exception):
                results[index] = sanitize_error(outcome)
            else:
                decision = decide(
                    outcome.score,
                    certificate,
                    policy,
                    item.reference,
                    is_suspended,
                    deployment.name,
                )
                bodies[index] = body = self._build_audit_body(decision, item.group, outcome)
                observations.append(Observation(outcome.score, body.group_hash, body.image_sha256))
                results[index] = decision
        if bodies:
            records = await self._commit_decisions(
                deployment, bodies, observations, key_id, idempotency_key
            )
            for (index, body), record in zip(bodies.items(), records, strict=True):
                results[index] = self._resolve_result(body, record)
            if deployment.audit_sampler.settings.keep_images_s:
                new_decisions = [
                    (scored[index][0].image, body)
                    for index, body in bodies.items()
                    if results[index] is body.response
                ]
                site_ids = await self._collect_site_images(
                    deployment, key_id, scored, bodies, records
                )
                await self._store_review_images(deployment.audit_sampler, new_decisions, site_ids)
        return list(results.values())

    async def _collect_site_images(
        self,
        deployment: Deployment,
        key_id: str,
        scored: dict[int, tuple[PredictionInput, ScoredImage | Exception]],
        bodies: dict[int, DecisionAuditRecord],
        records: Sequence[AuditRecord],
    ) -> set[str]:
        """Offer the new decisions to the key's site sample, and return the ids that it took."""
        collector, scorer = self._site_collector, deployment.scorer
        sample = collector.find_sample(deployment.site_samples, key_id, scorer.model.fingerprint)
        if sample is None:
            return set()
        files = {}
        for (index, body), record in zip(bodies.items(), records, strict=True):
            item, outcome = scored[index]
            if record.id == body.response.id and isinstance(outcome, ScoredImage):
                files[build_member(record, body, outcome.score)] = item.image
        return await collector.collect(sample, scorer, files)

    def _commit_decisions(
        self,
        deployment: Deployment,
        bodies: dict[int, DecisionAuditRecord],
        observations: Sequence[Observation],
        key_id: str,
        idempotency_key: str | None,
    ) -> Awaitable[list[AuditRecord]]:
        """Commit `bodies`, whose responses are first replaced if the key's stream is drifted."""

        def build_entries() -> list[AuditEntry]:
            return [
                _build_audit_entry(body, key_id, idempotency_key, index)
                for index, body in bodies.items()
            ]

        def apply_drift_test(streams: StreamUpdater) -> list[AuditEntry] | None:
            """Runs under the write lock, so every worker and replica sees one state."""
            if not (reference := deployment.certificate.data.drift_reference):
                return None
            stream = StreamKey(deployment.name, key_id, deployment.certificate.id)
            update = streams.observe(stream, reference, observations)
            if not update.is_drifted:
                return None
            for body in bodies.values():
                body.response, body.was_drifted = body.response.mark_drifted(), update.was_drifted
            return build_entries()

        return self._audit_writer.append(build_entries(), apply_drift_test)

    async def _store_review_images(
        self,
        sampler: AuditSampler,
        decisions: Sequence[tuple[bytes, DecisionAuditRecord]],
        site_ids: set[str],
    ) -> None:
        """Store the images that may be reviewed: abstained, or sampled for audit or for a site."""
        image_by_decision_id = {}
        for image, body in decisions:
            decision = body.response
            image_key = get_deduplication_key(decision.id, body.image_sha256, decision.confidence)
            is_sampled = decision.id in site_ids or sampler.is_sampled(body.group_hash or image_key)
            if decision.abstained or is_sampled:
                image_by_decision_id[decision.id] = image
        if image_by_decision_id:
            await review_images.store_images(self._database, image_by_decision_id)

    def _build_audit_body(
        self, decision: Decision, group: str | None, scored: ScoredImage
    ) -> DecisionAuditRecord:
        return DecisionAuditRecord(
            response=decision,
            y_pred=None if scored.score.reason else scored.score.y_pred,
            image_sha256=scored.image_sha256,
            group_hash=group and hmac.digest(self._group_secret, group.encode(), "sha256").hex(),
            request_id=logging_config.request_id.get(),
            ood_distance=scored.score.ood_distance,
            is_unfamiliar=scored.score.reason == UNFAMILIAR,
        )

    def _resolve_result(
        self, body: DecisionAuditRecord, record: AuditRecord
    ) -> Decision | DemurError:
        """Count and return the decision of `body`, unless `record` is that of an earlier try."""
        decision = body.response
        if record.id != decision.id:
            original = DecisionAuditRecord.model_validate_json(record.body)
            is_retry = original.get_request_fingerprint() == body.get_request_fingerprint()
            return original.response if is_retry else IdempotencyKeyReusedError()
        guarantee = decision.guarantee
        outcome = (decision.decision, decision.reason or "")
        self._metrics.get_decision_counter(
            body.deployment, guarantee.certificate, guarantee.policy, *outcome
        ).inc()
        return decision


def hash_idempotency_key(key_id: str, idempotency_key: str, deployment: str, scope: object) -> str:
    """Return the stored form of `idempotency_key`, distinct for each of the other arguments."""
    if deployment != DEFAULT_DEPLOYMENT:  # The hashes that version 0.1.0 stored must still match.
        scope = f"{deployment}:{scope}"
    return hashlib.sha256(f"{key_id}\n{scope}\n{idempotency_key}".encode()).hexdigest()[:32]


def _build_audit_entry(
    body: DecisionAuditRecord, key_id: str, idempotency_key: str | None, index: int
) -> AuditEntry:
    key_hash = idempotency_key and hash_idempotency_key(
        key_id, idempotency_key, body.deployment, index
    )
    return AuditEntry(body.response.id, DECISION_KIND, key_id, body.model_dump_json(), key_hash)
