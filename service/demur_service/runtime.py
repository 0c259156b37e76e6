"""The composition root of a worker: it creates the components and runs their background tasks."""

import asyncio
import contextlib

from demur_core.errors import UnavailableError, sanitize_error
from demur_core.ids import generate_id
from demur_service.auth import ApiKeyAuthenticator
from demur_service.inference.audit_writer import AuditWriter
from demur_service.inference.batcher import ScoringQueue
from demur_service.inference.deployment_manager import (
    POLL_INTERVAL_S,
    Deployment,
    DeploymentManager,
    ScorerLoader,
)
from demur_service.inference.prediction_service import PredictionService
from demur_service.jobs.scheduler import JobScheduler
from demur_service.logging_config import log
from demur_service.metrics import Metrics
from demur_service.monitoring.service import MonitoringService
from demur_service.rate_limiter import RateLimiter
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.settings import Settings
from demur_service.shared_state import SharedWorkerState
from demur_service.storage.audit_log import AuditEntry
from demur_service.storage.blob_store import BlobStore
from demur_service.storage.database import Database
from demur_service.storage.jobs import JobStore
from demur_service.storage.model_archives import delete_abandoned_parts
from demur_service.storage.model_registry import Registry

_PART_CLEANUP_INTERVAL_S = 60


class Runtime:
    """The components of the worker with index `slot`. Worker 0 also runs the monitors."""

    def __init__(
        self,
        settings: Settings,
        database: Database,
        shared_state: SharedWorkerState,
        slot: int,
        load_scorer: ScorerLoader,
    ) -> None:
        self.settings = settings
        self.database = database
        self.load_scorer = load_scorer
        self.registry = Registry(database, settings.home)
        self.jobs = JobStore(database, settings.job_silence_s)
        self.blob_store = BlobStore(database, settings.result_hours)
        self.job_scheduler = JobScheduler(settings, self.jobs)
        self.metrics = Metrics(slot)
        self.authenticator = ApiKeyAuthenticator(database, settings.admin_key)
        self.rate_limiter = RateLimiter(shared_state)
        self.deployment_manager = DeploymentManager(
            settings, database, self.authenticator, self.metrics, shared_state, slot, load_scorer
        )
        self.monitoring = MonitoringService(
            database, self.registry, self.metrics, is_leader=slot == 0
        )
        self.scoring_queue = ScoringQueue(settings.queue_size, shared_state)
        self._audit_writer = AuditWriter(database, self.metrics)
        group_secret = settings.group_secret or database.read_group_secret()
        self.prediction_service = PredictionService(
            self.scoring_queue,
            self._audit_writer,
            self.metrics,
            database,
            group_secret,
        )
        self._slot = slot
        self._polling_error: Exception | None = None

    def check_ready(self, name: str | None = None) -> Deployment:
        """Return the deployment `name`, or else `default`, or else any that is ready.

        A load balancer must not remove a replica while it can serve some deployment.

        Raises:
            NotFoundError: There is no deployment `name`.
            UnavailableError: It is not ready, or a decision could not be recorded.
        """
        if self._polling_error or self._audit_writer.is_failing:
            raise sanitize_error(OSError())
        ready_names = self.deployment_manager.ready_names
        if name is None and ready_names and DEFAULT_DEPLOYMENT not in ready_names:
            name = ready_names[0]
        return self.deployment_manager.get_deployment(name or DEFAULT_DEPLOYMENT)

    async def run_background_tasks(self) -> None:
        """Run until cancelled."""
        await asyncio.gather(
            self._poll_database(),
            self._clean_up_model_parts(),
            self.monitoring.run_background_tasks(),
        )

    async def _clean_up_model_parts(self) -> None:
        """Delete what killed registrations have left. Worker 0 does it for the replica."""
        while self._slot == 0:
            await asyncio.sleep(_PART_CLEANUP_INTERVAL_S)
            with contextlib.suppress(OSError):  # `_poll_database` reports a database failure.
                await asyncio.to_thread(delete_abandoned_parts, self.database)

    async def _poll_database(self) -> None:
        """Apply new revisions, and track whether the database is available."""
        while True:
            try:
                await self.deployment_manager.refresh_deployments()
                await asyncio.to_thread(self.blob_store.delete_expired)
                if self._audit_writer.is_failing:
                    # A worker that is not ready gets no requests, so it must probe by itself.
                    await self._audit_writer.append(
                        [AuditEntry(generate_id(), "storage.recovered", "service", "{}")]
                    )
            except Exception as error:
                if not self._polling_error:
                    log.error("not ready: %s", error, exc_info=not isinstance(error, OSError))
                self._polling_error = error
            else:
                if self._polling_error:
                    log.warning("the database is back")
                self._polling_error = None
            is_ready = False
            with contextlib.suppress(UnavailableError):
                is_ready = bool(self.check_ready())
            self.metrics.ready_workers.set(is_ready)
            self.metrics.waiting_images.set(self.scoring_queue.in_flight_count)
            await asyncio.sleep(POLL_INTERVAL_S)
