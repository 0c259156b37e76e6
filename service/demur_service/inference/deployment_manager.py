"""The model and certificate of each deployment, reloaded when the database changes."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from demur_calibration.certificate import Certificate
from demur_calibration.decision import Guarantee, validate_certificate_for_model
from demur_core.errors import (
    BadInput,
    CheckFailed,
    ConflictError,
    MissingExtraError,
    StorageUnavailableError,
    UnavailableError,
)
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer
from demur_service.auth import ApiKeyAuthenticator
from demur_service.logging_config import log
from demur_service.metrics import Metrics
from demur_service.monitoring.audit_sampler import AuditSampler
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.registry import Activation
from demur_service.settings import Settings
from demur_service.shared_state import NO_REVISION, SharedWorkerState
from demur_service.storage.database import Database
from demur_service.storage.deployments import make_unknown_deployment_error
from demur_service.storage.model_registry import Registry
from demur_service.storage.monitor_runs import get_suspended_policies
from demur_service.storage.site_samples import SiteSampleRecord, list_sampling

type ScorerLoader = Callable[[Model], Scorer]

POLL_INTERVAL_S = 0.25
_PROPAGATION_TIMEOUT_S = 60
_RETRY_INTERVAL_S = 2
# Loading the same revision again would fail in the same way.
_PERMANENT_ERRORS = (BadInput, CheckFailed, MissingExtraError)
_LOADING_MESSAGE = "Not ready: the model is loading."
_TRANSIENT_MESSAGE = "Not ready: the active model cannot be loaded just now."


@dataclass(frozen=True)
class Deployment:
    """A model with its certificate. A request uses one throughout, even during an activation."""

    name: str
    scorer: Scorer
    certificate: Certificate
    """With the model's class labels."""
    suspended_policies: frozenset[str]
    """The policies that abstain on every image."""
    audit_sampler: AuditSampler
    site_samples: list[SiteSampleRecord]
    """Those that were sampling when it was loaded."""

    def resolve_policy_name(self, name: str | None) -> str:
        """Return `name`, or the certificate's default policy if it is None.

        Raises:
            BadInput: `name` is unknown or empty, or is None and there is no default.
        """
        if name == "":  # Typically an unset variable, in a caller that meant a specific policy.
            names = ", ".join(self.certificate.policies)
            raise BadInput(
                f"`policy` is empty: omit it, or name one of: {names}", code="unknown_policy"
            )
        try:
            return self.certificate.resolve_policy_name(name)
        except BadInput as error:
            raise BadInput(str(error), code="unknown_policy") from error

    def get_guarantee(self, policy: str) -> Guarantee:
        """Return the guarantee of `policy`, without bounds if it is suspended."""
        is_suspended = policy in self.suspended_policies
        return Guarantee.from_certificate(self.certificate, policy, is_suspended)


def check_servable(model: Model, certificate: Certificate, settings: Settings) -> Certificate:
    """Return `certificate` with the class labels of `model`.

    Raises:
        ConflictError: It is another model's, or a demonstration that `settings` do not allow.
    """
    try:
        certificate = validate_certificate_for_model(model, certificate)
    except BadInput as error:
        raise ConflictError(str(error), code="wrong_model") from error
    if certificate.demonstration and not settings.allows_demonstration:
        raise ConflictError(
            "this certificate is a demonstration, not for clinical use, and is served beyond "
            "loopback only with --demo (DEMUR_DEMO=1)",
            code="demonstration",
        )
    return certificate


class DeploymentManager:
    """Keeps a worker's deployments and API keys at the revision of the database.

    The worker publishes its revision at index `slot` of `shared_state.revisions`.
    """

    def __init__(
        self,
        settings: Settings,
        database: Database,
        authenticator: ApiKeyAuthenticator,
        metrics: Metrics,
        shared_state: SharedWorkerState,
        slot: int,
        load_scorer: ScorerLoader,
    ) -> None:
        self._settings = settings
        self._database = database
        self._registry = Registry(database, settings.home)
        self._authenticator = authenticator
        self._revisions = shared_state.revisions
        self._slot = slot
        self._load_scorer = load_scorer
        self._unready_gauge = metrics.deployment_unready_workers
        self._scorer_by_fingerprint: dict[str, Scorer] = {}
        self._load_tasks: dict[str, asyncio.Task[Scorer]] = {}
        self._deployments: dict[str, Deployment] = {}
        self._not_ready_messages = {DEFAULT_DEPLOYMENT: "The service is starting."}
        self._retry_at = math.inf

    @property
    def ready_names(self) -> list[str]:
        """The names of the deployments that can answer."""
        return sorted(self._deployments)

    @property
    def not_ready_names(self) -> list[str]:
        """The names of the deployments that cannot be loaded."""
        return sorted(self._not_ready_messages)

    def get_deployment(self, name: str) -> Deployment:
        """Return the deployment `name`.

        Raises:
            UnavailableError: It cannot be loaded. The message gives the cause.
            NotFoundError: It was never activated, or is retired.
        """
        if deployment := self._deployments.get(name):
            return deployment
        if message := self._not_ready_messages.get(name):
            raise UnavailableError(message, code="not_ready", retry_after_s=1)
        raise make_unknown_deployment_error(name)

    async def refresh_deployments(self) -> None:
        """Load a new revision, if any. Each deployment serves as before until it is reloaded."""
        revision = await asyncio.to_thread(self._registry.get_revision)
        if revision == self._revisions[self._slot] and time.monotonic() < self._retry_at:
            return
        while True:
            await self._authenticator.reload_keys()
            try:
                is_complete = await self._reload_deployments(revision)
            except Exception:
                for name in self.ready_names:  # Any of them may have been suspended or replaced.
                    self._mark_not_ready(name, _TRANSIENT_MESSAGE)
                raise  # The revision stays unchanged, so the next call retries.
            if is_complete:
                break
            revision = await asyncio.to_thread(self._registry.get_revision)
        self._revisions[self._slot] = revision

    async def wait_for_propagation(self) -> None:
        """Wait, for a minute at most, until every worker of this replica has this revision."""
        revision = await asyncio.to_thread(self._registry.get_revision)
        deadline = time.monotonic() + _PROPAGATION_TIMEOUT_S
        while time.monotonic() < deadline and any(
            NO_REVISION < worker_revision < revision for worker_revision in self._revisions
        ):
            await asyncio.sleep(0.01)

    def get_scorer(self, fingerprint: str) -> Scorer:
        """Return a scorer of the registered model `fingerprint`, loading it unless it is served.

        Raises:
            ModelError: This machine does not reproduce the model's reference logits.
        """
        scorer = self._scorer_by_fingerprint.get(fingerprint)
        return scorer or self._load_scorer(self._registry.load_model(fingerprint))

    async def _wait_for_model(self, fingerprint: str, revision: int) -> bool:
        """Load a model's scorer. Return False, and keep loading, if `revision` is superseded.

        A large model takes minutes, for which no revocation or suspension may wait.
        """
        if fingerprint in self._scorer_by_fingerprint:
            return True
        if fingerprint not in self._load_tasks:
            load = asyncio.to_thread(self.get_scorer, fingerprint)
            self._load_tasks[fingerprint] = asyncio.create_task(load)
        while (await asyncio.wait([self._load_tasks[fingerprint]], timeout=POLL_INTERVAL_S))[1]:
            if await asyncio.to_thread(self._registry.get_revision) != revision:
                return False
        self._scorer_by_fingerprint[fingerprint] = self._load_tasks.pop(fingerprint).result()
        return True

    async def _reload_deployments(self, revision: int) -> bool:
        """Return False if `revision` was superseded while a model was loading."""
        activations = await asyncio.to_thread(self._registry.deployments.list_current)
        names = {activation.deployment for activation in activations}
        for retired_name in {*self._deployments, *self._not_ready_messages} - names:
            self._set_deployment(retired_name, None)
        for new_name in names - {*self._deployments, *self._not_ready_messages}:
            self._not_ready_messages[new_name] = _LOADING_MESSAGE
        # Loaded models first, so that a suspension does not wait for another deployment's model.
        activations.sort(key=lambda activation: activation.model not in self._scorer_by_fingerprint)
        retry_at = math.inf
        for activation in activations:
            name = activation.deployment
            # No fallback to the previous certificate: an admin may have replaced it as invalid.
            try:
                if activation.certificate and not await self._wait_for_model(
                    activation.model, revision
                ):
                    return False
                deployment = await asyncio.to_thread(self._load_deployment, activation)
                self._set_deployment(name, deployment)
            except _PERMANENT_ERRORS as error:
                self._mark_not_ready(name, f"Not ready: {error}.")
            except StorageUnavailableError:
                raise
            except Exception as error:
                self._mark_not_ready(name, _TRANSIENT_MESSAGE, error)
                retry_at = time.monotonic() + _RETRY_INTERVAL_S
        self._retry_at = retry_at
        for unused in self._scorer_by_fingerprint.keys() - {each.model for each in activations}:
            del self._scorer_by_fingerprint[unused]
        while self._load_tasks:  # Their activations were superseded.
            self._load_tasks.popitem()[1].cancel()
        return True

    def _set_deployment(self, name: str, deployment: Deployment | None) -> None:
        if deployment:
            self._deployments[name] = deployment
        else:
            self._deployments.pop(name, None)
        self._not_ready_messages.pop(name, None)
        self._unready_gauge.labels(name).set(0)

    def _mark_not_ready(self, name: str, message: str, error: Exception | None = None) -> None:
        if self._not_ready_messages.get(name) != message:
            log.warning(message, exc_info=error, extra={"fields": {"deployment": name}})
        self._not_ready_messages[name] = message
        self._deployments.pop(name, None)
        self._unready_gauge.labels(name).set(1)

    def _load_deployment(self, activation: Activation) -> Deployment:
        if activation.certificate is None:
            raise BadInput("no certificate is active; an admin must activate one")
        scorer, certificate = self._load_certificate(activation.model, activation.certificate)
        name = activation.deployment
        with self._database.read() as connection:
            suspended = get_suspended_policies(connection, name, certificate.id)
            sampler, site_samples = AuditSampler.load(connection), list_sampling(connection, name)
        return Deployment(name, scorer, certificate, suspended, sampler, site_samples)

    def _load_certificate(self, model: str, certificate_id: str) -> tuple[Scorer, Certificate]:
        """Return the certificate with its scorer. Deployments of one `model` share its engine."""
        for deployment in self._deployments.values():
            if deployment.certificate.id == certificate_id:
                return deployment.scorer, deployment.certificate
        certificate = self._registry.get_certificate(certificate_id)
        scorer = self._scorer_by_fingerprint[model]
        certificate = check_servable(scorer.model, certificate, self._settings)
        return scorer.with_ood_check(certificate.ood_check), certificate
