"""The parent process: accepts connections, dispatches them, and restarts workers that die.

If workers accepted from a shared socket, a few long-lived connections would be spread unevenly and
cores would idle. Dispatch is by least connections. No request passes through this process.
"""

import contextlib
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from demur_service.files.temporary import remove_abandoned_directories
from demur_service.logging_config import log
from demur_service.server.engine_process import EngineProcess
from demur_service.server.worker import READY, Worker, WorkerConfig
from demur_service.shared_state import NO_REVISION

_RESTART_DELAY_S = 1
_DISPATCH_TIMEOUT_S = 5
_EXIT_TIMEOUT_S = 3


@dataclass
class _WorkerHandle:
    slot: int
    process: BaseProcess
    channel: socket.socket
    started_at: float
    is_ready: bool = False
    dispatched_count: int = 0


class Supervisor:
    """Forks one worker per slot of `config.shared_state`, and passes them connections."""

    def __init__(
        self, config: WorkerConfig, listener: socket.socket, engine_process: EngineProcess
    ) -> None:
        self._engine_process = engine_process
        self._config = config
        self._shared_state = config.shared_state
        self._listener = listener
        self._workers: list[_WorkerHandle] = []
        self._restart_times = dict.fromkeys(range(len(self._shared_state.revisions)), 0.0)
        self._is_serving = False
        self._is_stopping = False

    def run(self, on_ready: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT, then finish the requests in flight.

        Args:
            on_ready: Called once, when all workers have started.

        Raises:
            ChildProcessError: A worker exited during start-up.
        """
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, self._request_stop)
        self._listener.setblocking(False)
        try:
            while not self._is_stopping:
                self._spawn_missing_workers()
                if not self._is_serving and all(worker.is_ready for worker in self._workers):
                    on_ready()
                    self._is_serving = True
                self._poll_once()
            self._dispatch_connections()
        finally:
            self._shut_down()

    def _request_stop(self, *_: object) -> None:
        self._is_stopping = True

    def _poll_once(self) -> None:
        sockets = [worker.channel for worker in self._workers]
        if self._is_serving and any(worker.is_ready for worker in self._workers):
            sockets.append(self._listener)
        readable = wait(sockets, timeout=0.1)
        for worker in [worker for worker in self._workers if worker.channel in readable]:
            worker.is_ready = False
            with contextlib.suppress(ConnectionError):
                worker.is_ready = worker.channel.recv(1) == READY
            if not worker.is_ready:
                self._reap_worker(worker)
        if self._listener in readable:
            self._dispatch_connections()

    def _dispatch_connections(self) -> None:
        while any(worker.is_ready for worker in self._workers):
            try:
                client_socket, _ = self._listener.accept()
            except OSError:  # The backlog is empty, or the client has disconnected.
                return
            with client_socket:
                for worker in sorted(
                    (worker for worker in self._workers if worker.is_ready), key=self._get_load
                ):
                    try:
                        socket.send_fds(worker.channel, [b"."], [client_socket.fileno()])
                    except TimeoutError, ConnectionError:  # The worker is hung or dead.
                        self._reap_worker(worker)
                    except OSError:  # Too many descriptors are in flight.
                        break
                    else:
                        worker.dispatched_count += 1
                        break

    def _get_load(self, worker: _WorkerHandle) -> tuple[int, int]:
        return worker.dispatched_count - self._shared_state.closed_connection_counts[
            worker.slot
        ], worker.dispatched_count

    def _get_supervisor_sockets(self) -> list[socket.socket]:
        """A child must close these: an open copy would keep the others from seeing EOF."""
        return [self._listener, *(worker.channel for worker in self._workers)]

    def _spawn_missing_workers(self) -> None:
        self._engine_process.ensure_running(self._get_supervisor_sockets())
        for slot, restart_at in list(self._restart_times.items()):
            if time.monotonic() >= restart_at:
                del self._restart_times[slot]
                self._spawn_worker(slot)

    def _spawn_worker(self, slot: int) -> None:
        parent_socket, child_socket = socket.socketpair()
        inherited_sockets = [parent_socket, *self._get_supervisor_sockets()]
        self._shared_state.closed_connection_counts[slot] = 0
        self._config.database.close()
        # A dead worker's uploads hold patient data.
        remove_abandoned_directories(self._config.settings.upload_directory)
        process = multiprocessing.get_context("fork").Process(
            target=_run_worker, args=(self._config, slot, child_socket, inherited_sockets)
        )
        process.start()
        child_socket.close()
        parent_socket.settimeout(_DISPATCH_TIMEOUT_S)
        self._workers.append(_WorkerHandle(slot, process, parent_socket, time.monotonic()))

    def _reap_worker(self, worker: _WorkerHandle) -> None:
        worker.process.kill()
        worker.process.join()
        worker.channel.close()
        self._workers.remove(worker)
        self._shared_state.revisions[worker.slot] = NO_REVISION
        if not self._is_serving:
            raise ChildProcessError("a worker could not start; the log above says why")
        fields = {"worker": worker.process.pid, "exit_code": worker.process.exitcode}
        log.error("a worker exited, and is being restarted", extra={"fields": fields})
        self._restart_times[worker.slot] = worker.started_at + _RESTART_DELAY_S

    def _shut_down(self) -> None:
        self._listener.close()
        for worker in self._workers:
            with contextlib.suppress(OSError):
                worker.channel.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + self._config.settings.shutdown_s + _EXIT_TIMEOUT_S
        for worker in self._workers:
            worker.process.join(max(0, deadline - time.monotonic()))
            worker.process.kill()
            worker.channel.close()
        self._engine_process.stop()


def _run_worker(
    config: WorkerConfig, slot: int, channel: socket.socket, inherited_sockets: list[socket.socket]
) -> None:
    for inherited_socket in inherited_sockets:
        inherited_socket.close()
    try:
        Worker(config, slot, channel).run()
    except Exception as error:
        log.error("a worker failed: %s", error, exc_info=not isinstance(error, OSError))
        raise SystemExit(1) from None
