"""Admin routes for monitoring: guarantees, settings, time series and the sampled scores."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Response
from pydantic import AwareDatetime

from demur_calibration.certificate import Certificate
from demur_core.errors import BadInput, ConflictError, NotFoundError, QueueFullError
from demur_service.api.dependencies import (
    CallerDependency,
    DeploymentFilter,
    DeploymentName,
    IdParameter,
    RuntimeDependency,
)
from demur_service.api.responses import describe_error_responses
from demur_service.monitoring.score_export import export_sampled_scores
from demur_service.monitoring.status import get_guarantee_status, list_guarantee_statuses
from demur_service.monitoring.time_series import build_time_series
from demur_service.runtime import Runtime
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.schemas.monitoring import (
    GuaranteeStatus,
    GuaranteeStatusList,
    MonitoringSettings,
    Note,
    TimeSeries,
)
from demur_service.storage import drift_states, monitor_runs
from demur_service.storage.counters import MINUTES_PER_HOUR, RETENTION_DAYS
from demur_service.storage.monitor_runs import RunKey
from demur_service.storage.monitoring_settings import load_settings, update_settings
from demur_service.storage.schema import format_timestamp

MAX_POINTS = 2000
MAX_HOURS_BY_MINUTE = 48
_POLICY_PATH = "/v1/admin/guarantees/{certificate}/{policy}"
_EARLIEST, _LATEST = datetime(2000, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)

OptionalId = Annotated[str | None, Query(pattern=r"^[ -~]{1,256}$")]

router = APIRouter(tags=["monitoring"])


def _resolve_run_key(
    certificate: IdParameter,
    policy: IdParameter,
    runtime: RuntimeDependency,
    deployment: DeploymentFilter,
) -> RunKey:
    deployment, selected = _resolve_certificate(runtime, deployment, certificate)
    if policy not in selected.policies:
        raise NotFoundError("The certificate has no policy of this name.", code="unknown_policy")
    return RunKey(deployment, certificate, policy)


_RunKeyDependency = Annotated[RunKey, Depends(_resolve_run_key)]


@router.get("/v1/admin/guarantees", responses=describe_error_responses(404, 409))
def list_guarantees(
    runtime: RuntimeDependency, deployment: DeploymentFilter, certificate: OptionalId = None
) -> GuaranteeStatusList:
    """Each policy's status, evidence and drift. Default: those of the active certificate."""
    deployment, selected = _resolve_certificate(runtime, deployment, certificate)
    runtime.monitoring.process_pending_records()
    with runtime.database.read() as connection:
        return list_guarantee_statuses(connection, deployment, selected)


@router.post(_POLICY_PATH + "/suspend", responses=describe_error_responses(400, 404, 409))
async def suspend_guarantee(
    run_key: _RunKeyDependency, body: Note, runtime: RuntimeDependency, caller: CallerDependency
) -> GuaranteeStatus:
    """Abstain on everything under this policy in one deployment, as after an alarm."""

    def store_suspension() -> None:
        with runtime.database.write() as connection:
            monitor_runs.suspend_policy(connection, run_key, caller.id, body.note)

    await asyncio.to_thread(store_suspension)
    return await _get_status_after_propagation(runtime, run_key)


@router.post(_POLICY_PATH + "/resume", responses=describe_error_responses(400, 404, 409))
async def resume_guarantee(
    run_key: _RunKeyDependency, body: Note, runtime: RuntimeDependency, caller: CallerDependency
) -> GuaranteeStatus:
    """Start a new run, which ends a suspension or a pause and resets a raised size limit."""

    def restart_run() -> None:
        selected = runtime.monitoring.get_certificate(run_key.certificate)
        with runtime.database.write(increment_revision=True) as connection:
            status = get_guarantee_status(connection, run_key.deployment, selected, run_key.policy)
            is_limit_raised = (status.size_limit or 0) > status.largest_group
            if not (status.suspension or status.pauses or is_limit_raised):
                detail = "This policy is not suspended, and its monitor is not paused."
                raise ConflictError(detail, code="not_suspended")
            monitor_runs.start_new_run(connection, run_key, caller.id, body.note)

    await asyncio.to_thread(restart_run)
    return await _get_status_after_propagation(runtime, run_key)


@router.post("/v1/admin/drift/{key}/reset", responses=describe_error_responses(400, 404, 409))
def reset_drift(
    key: IdParameter,
    body: Note,
    runtime: RuntimeDependency,
    caller: CallerDependency,
    deployment: DeploymentName,
) -> GuaranteeStatusList:
    """Answer a drifted key again, and restart its drift test under the active certificate."""
    certificate = runtime.deployment_manager.get_deployment(deployment).certificate
    stream = drift_states.StreamKey(deployment, key, certificate.id)
    with runtime.database.write() as connection:
        if not drift_states.reset_stream(connection, stream, caller.id, body.note):
            detail = f"No key with this id is drifted in the deployment `{deployment}`."
            raise ConflictError(detail, code="not_drifted")
    with runtime.database.read() as connection:
        return list_guarantee_statuses(connection, deployment, certificate)


@router.get("/v1/admin/watch/settings")
def get_monitoring_settings(runtime: RuntimeDependency) -> MonitoringSettings:
    """The current settings of sampling, review and the monitor."""
    with runtime.database.read() as connection:
        return load_settings(connection)


@router.patch("/v1/admin/watch/settings", responses=describe_error_responses(400))
async def update_monitoring_settings(
    changes: MonitoringSettings, runtime: RuntimeDependency, caller: CallerDependency
) -> MonitoringSettings:
    """Change the fields that are given, on every replica."""
    await asyncio.to_thread(_process_all_records, runtime)
    settings = await asyncio.to_thread(update_settings, runtime.database, changes, caller.id)
    await runtime.deployment_manager.wait_for_propagation()
    return settings


@router.get("/v1/admin/watch/series", responses=describe_error_responses(404))
def get_time_series(
    runtime: RuntimeDependency,
    deployment: DeploymentName,
    hours: Annotated[int, Query(ge=1, le=24 * RETENTION_DAYS)] = 24,
    step_minutes: Annotated[int, Query(ge=1, le=7 * 24 * 60)] = 15,
    policy: OptionalId = None,
) -> TimeSeries:
    """Volume, abstention rate, latency and drift, up to now."""
    if 60 * hours > MAX_POINTS * step_minutes:
        raise BadInput(f"The series would have over {MAX_POINTS} points: raise `step_minutes`.")
    if hours > MAX_HOURS_BY_MINUTE and step_minutes % MINUTES_PER_HOUR:
        detail = f"Beyond {MAX_HOURS_BY_MINUTE} hours, a step must be a whole number of hours."
        raise BadInput(detail)
    runtime.monitoring.process_pending_records()
    return build_time_series(
        runtime.database,
        runtime.monitoring.get_certificate,
        deployment,
        hours,
        step_minutes,
        policy,
    )


@router.get(
    "/v1/admin/watch/scores",
    response_class=Response,
    responses={200: {"content": {"text/csv": {}}}, **describe_error_responses(404, 409)},
)
def export_scores(
    runtime: RuntimeDependency,
    deployment: DeploymentFilter,
    certificate: OptionalId = None,
    since: AwareDatetime = _EARLIEST,
    until: AwareDatetime = _LATEST,
    unlabelled_as_wrong: bool = False,
) -> Response:
    """A score table of a deployment's sampled images, scored as under `certificate`."""
    deployment, selected = _resolve_certificate(runtime, deployment, certificate)
    stored = (stored.certificate for stored in runtime.registry.list_certificates())
    scoring = selected.model, selected.ood_check
    certificates = [other for other in stored if (other.model, other.ood_check) == scoring]
    start, end = (format_timestamp(min(max(time, _EARLIEST), _LATEST)) for time in (since, until))
    _process_all_records(runtime)
    table = export_sampled_scores(
        runtime.database, deployment, certificates, start, end, unlabelled_as_wrong
    )
    attachment = {"Content-Disposition": 'attachment; filename="audited-images.csv"'}
    return Response(table, media_type="text/csv", headers=attachment)


def _resolve_certificate(
    runtime: Runtime, deployment: str | None, certificate: str | None
) -> tuple[str, Certificate]:
    if certificate:
        selected = runtime.monitoring.get_certificate(certificate)
        return deployment or _find_only_deployment(runtime, certificate), selected
    active = runtime.deployment_manager.get_deployment(deployment or DEFAULT_DEPLOYMENT)
    return active.name, active.certificate


def _find_only_deployment(runtime: Runtime, certificate: str) -> str:
    names = runtime.registry.deployments.find_deployments(certificate)
    if len(names) > 1:
        detail = (
            f"Set `deployment` to one of those that serve this certificate: {', '.join(names)}."
        )
        raise ConflictError(detail, code="deployment_required")
    return names[0]


def _process_all_records(runtime: Runtime) -> None:
    if not runtime.monitoring.process_pending_records():
        raise QueueFullError("audit records")


async def _get_status_after_propagation(runtime: Runtime, run_key: RunKey) -> GuaranteeStatus:
    def read_status() -> GuaranteeStatus:
        selected = runtime.monitoring.get_certificate(run_key.certificate)
        with runtime.database.read() as connection:
            return get_guarantee_status(connection, run_key.deployment, selected, run_key.policy)

    await runtime.deployment_manager.wait_for_propagation()
    return await asyncio.to_thread(read_status)
