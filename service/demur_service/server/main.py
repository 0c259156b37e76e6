"""Service start-up: validate the settings and the model, bind the port, run the supervisor."""

import contextlib
import gc
import multiprocessing
import resource
import shlex
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path
from typing import NamedTuple

from demur_core.errors import BadInput, CheckFailed, MissingExtraError, ModelError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.cuda_support import get_cuda_unavailable_reason, has_nvidia_gpu
from demur_scoring.engines.factory import get_cpu_only_reason, resolve_device
from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
from demur_scoring.scorer import Scorer
from demur_service.logging_config import configure_logging
from demur_service.metrics import create_metrics_directory
from demur_service.schemas.deployments import DEFAULT_DEPLOYMENT
from demur_service.server.engine_process import EngineProcess
from demur_service.server.startup_model import (
    STARTUP_ACTOR,
    StartupDeployment,
    activate_startup_deployment,
    resolve_startup_deployment,
    resolve_stored_deployment,
)
from demur_service.server.supervisor import Supervisor
from demur_service.server.worker import WorkerConfig
from demur_service.settings import Settings
from demur_service.shared_state import SharedWorkerState
from demur_service.storage import api_keys
from demur_service.storage.database import Database
from demur_service.storage.model_registry import Registry

_LISTEN_BACKLOG = 4096
_OPEN_FILE_LIMIT = 65536
_MIN_SAFE_KEY_LENGTH = 20


def serve(settings: Settings, echo: Callable[[str], None]) -> None:
    """Run the service until SIGTERM or SIGINT.

    Args:
        settings: The service's settings.
        echo: Receives the start-up banner, once all workers are ready.

    Raises:
        BadInput: The settings, model or certificate are invalid; no port has been opened.
        OSError: The database or the port is unavailable, or a worker could not start.
    """
    configure_logging(settings.log_level)
    tls_context = _create_tls_context(settings)
    database = Database.open(settings)
    registry = Registry(database, settings.home)
    names = [activation.deployment for activation in registry.deployments.list_current()]
    deployment, (device, has_gpu, unused_gpu_reason) = _find_servable_deployment(
        settings, database, registry
    )
    worker_count = settings.workers or get_available_cpu_count()
    with _create_listener(settings) as listener, create_metrics_directory():
        activate_startup_deployment(deployment, registry)
        url = _format_url(settings, listener)
        lines = [
            f"demur is listening on {url} ({device}, workers: {worker_count})",
            *_describe_deployment(deployment),
        ]
        if len(names) > 1:
            lines.append(f"Deployments: {', '.join(names)}. The above is {deployment.name}.")
        if deployment.name != DEFAULT_DEPLOYMENT:
            lines.append("The deployment default cannot be loaded: see /readyz?deployment=default.")
        if unused_gpu_reason:
            lines.append(f"This machine's GPU is not used: {unused_gpu_reason}.")
        del deployment

        def print_banner() -> None:
            echo("\n".join([*lines, *_provision_admin_key(settings, database, url)]))

        gc.freeze()  # Otherwise each worker's collector would trigger copy-on-write.
        engine_process = EngineProcess(settings.device if has_gpu else "cpu")
        worker_config = WorkerConfig(
            settings,
            database,
            SharedWorkerState(worker_count),
            tls_context,
            engine_process.create_scorer,
        )
        Supervisor(worker_config, listener, engine_process).run(print_banner)


class DeviceStatus(NamedTuple):
    """The device that runs the model, and whether the machine's GPU is usable."""

    model_device: str
    has_usable_gpu: bool
    unused_gpu_reason: str | None


def _find_servable_deployment(
    settings: Settings, database: Database, registry: Registry
) -> tuple[StartupDeployment, DeviceStatus]:
    """Return `default`, or another deployment if no option names it and it cannot be loaded.

    Raises the error of `default` if none can be loaded.
    """
    resolvers = [partial(resolve_startup_deployment, settings, registry)]
    if not (settings.model or settings.certificate):
        resolvers += [
            partial(resolve_stored_deployment, activation, settings, registry)
            for activation in registry.deployments.list_current()
            if activation.deployment != DEFAULT_DEPLOYMENT
        ]
    errors = []
    for resolve_deployment in resolvers:
        try:
            deployment = resolve_deployment()
            database.close()  # No connection may cross the fork.
            return deployment, _check_device_in_subprocess(deployment.model, settings.device)
        except (BadInput, CheckFailed, MissingExtraError) as error:
            errors.append(error)
    raise errors[0]


def _check_device_in_subprocess(model: Model, device: str) -> DeviceStatus:
    """Engines do not survive a fork, so the supervisor must not create one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(_load_and_check_device, model.directory, device).result()
        except BrokenProcessPool as error:
            raise ModelError("the engine crashed while it loaded the model") from error


def _load_and_check_device(model_directory: Path, device: str) -> DeviceStatus:
    """Takes the directory, since passing a model to the pool would copy its weights."""
    return check_device(Model.load(model_directory), device)


def check_device(model: Model, device: str) -> DeviceStatus:
    """Verify `model` on the engine that `device` selects. Raises ModelError if it fails."""
    model_device = Scorer(model, device).device
    reason = None
    if device == "auto" and model_device == "cpu" and has_nvidia_gpu():
        reason = get_cuda_unavailable_reason() or get_cpu_only_reason(model)
    return DeviceStatus(model_device, resolve_device(device) == "cuda", reason)


def _create_tls_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls_certificate is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_certificate, settings.tls_key, password="")
        if settings.tls_client_ca:
            context.load_verify_locations(settings.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise BadInput(f"TLS needs a PEM certificate and its unencrypted key: {error}") from error
    return context


def _create_listener(settings: Settings) -> socket.socket:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS grants less than its stated maximum.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, _OPEN_FILE_LIMIT)), hard_limit)
        )
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    return socket.create_server(
        (settings.host, settings.port), family=family, backlog=_LISTEN_BACKLOG
    )


def _format_url(settings: Settings, listener: socket.socket) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.tls_certificate else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def _describe_deployment(deployment: StartupDeployment) -> list[str]:
    lines = [f"Model {deployment.model.fingerprint[:12]}: {' or '.join(deployment.model.labels)}"]
    if deployment.certificate is None:
        return [
            *lines,
            "No certificate is active: nothing is answered until an admin activates one.",
        ]
    lines.append(
        f"Certificate {deployment.certificate.id[:12]}, for {deployment.certificate.population}"
    )
    if deployment.certificate.demonstration:
        lines.append("This certificate is a demonstration, not for clinical use.")
    if deployment.certificate.provisional_notice:
        lines.append(deployment.certificate.provisional_notice)
    if deployment.overrides_options:
        lines.append("An admin activated it since these options were first used, so it stays.")
    return lines


def _provision_admin_key(settings: Settings, database: Database, url: str) -> list[str]:
    """Create the first admin key if none exists, and return the banner's lines about it."""
    if settings.admin_key:
        is_short = len(settings.admin_key) < _MIN_SAFE_KEY_LENGTH
        return ["DEMUR_ADMIN_KEY is short enough to be guessed."] if is_short else []
    admin_key = api_keys.create_first_admin_key(database, STARTUP_ACTOR)
    if admin_key is None:
        return []
    sample_argument = shlex.quote(f"@{BUNDLED_MODEL_DIRECTORY / 'sample.jpg'}")
    return [
        f"\nAdmin key, shown only this once: {admin_key.key}\n",
        f"  curl -H 'Authorization: Bearer {admin_key.key}' "
        f"--data-binary {sample_argument} {url}/v1/predict\n",
    ]
