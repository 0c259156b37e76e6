"""The process that runs a replica's GPU and large models. Workers send it preprocessed pixels."""

import multiprocessing
import signal
import socket
from collections.abc import Sequence
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from demur_scoring.engines.ipc_client import EngineClient, create_socket_pair
from demur_scoring.engines.ipc_server import EngineServer
from demur_scoring.model.artifact import Model
from demur_scoring.scorer import Scorer
from demur_service.logging_config import log


class EngineProcess:
    """Create it before the workers are forked. Requests wait while the process restarts.

    Args:
        device: `auto`, `cpu` or `cuda`. On `cpu`, the process starts with the first large model.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._client_socket, self._server_socket = create_socket_pair()
        self._process: BaseProcess | None = None

    def create_scorer(self, model: Model) -> Scorer:
        """Return a scorer that uses this process; a small `model` on a CPU runs in the worker."""
        if not model.is_large and (self._device == "cpu" or model.config.precision == "int8"):
            return Scorer(model, self._device)
        engine = EngineClient(model, self._client_socket)
        if not model.is_large and self._device == "auto" and engine.device == "cpu":
            return Scorer(model, "cpu")  # An operator has no GPU kernel.
        return Scorer(model, engine=engine)

    def ensure_running(self, inherited_sockets: Sequence[socket.socket]) -> None:
        """Start the process unless it is alive. It closes its copies of `inherited_sockets`."""
        if self._process:
            if self._process.is_alive():
                return
            fields = {"exit_code": self._process.exitcode}
            log.error("the engine process exited, and is being restarted", extra={"fields": fields})
        elif self._device == "cpu" and not wait([self._server_socket], timeout=0):
            return  # No worker has asked for an engine.
        fork_context = multiprocessing.get_context("fork")
        self._process = fork_context.Process(target=self._run_server, args=(inherited_sockets,))
        self._process.start()

    def stop(self) -> None:
        """Kill the process."""
        if self._process:
            self._process.kill()

    def _run_server(self, inherited_sockets: Sequence[socket.socket]) -> None:
        for inherited_socket in (self._client_socket, *inherited_sockets):
            inherited_socket.close()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_IGN)  # The workers have requests to finish.
        try:
            EngineServer(self._device).serve(self._server_socket)
        except Exception:
            log.exception("the engine process failed")
            raise SystemExit(1) from None
