"""A worker process: uvicorn, serving the connections that the supervisor dispatches to it."""

import asyncio
import contextlib
import gc
import signal
import socket
import ssl
from dataclasses import dataclass

import uvicorn

from demur_service.api.app import create_asgi_app
from demur_service.inference.deployment_manager import ScorerLoader
from demur_service.runtime import Runtime
from demur_service.server.http_protocol import HttpProtocol
from demur_service.settings import Settings
from demur_service.shared_state import SharedWorkerState
from demur_service.storage.database import Database

READY = b"!"
_KEEP_ALIVE_TIMEOUT_S = 75  # Longer than a proxy's, so that the proxy closes first.


@dataclass(frozen=True)
class WorkerConfig:
    """What all workers inherit from the supervisor."""

    settings: Settings
    database: Database
    shared_state: SharedWorkerState
    tls_context: ssl.SSLContext | None
    load_scorer: ScorerLoader


class Worker(uvicorn.Server):
    """A uvicorn server that shuts down gracefully when `channel` to the supervisor closes."""

    def __init__(self, worker_config: WorkerConfig, slot: int, channel: socket.socket) -> None:
        self._worker_config = worker_config
        self._slot = slot
        self._channel = channel
        self._runtime = Runtime(
            worker_config.settings,
            worker_config.database,
            worker_config.shared_state,
            slot,
            worker_config.load_scorer,
        )
        self._accept_tasks: set[asyncio.Task[None]] = set()
        config = uvicorn.Config(
            create_asgi_app(self._runtime),
            loop="uvloop",
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=worker_config.settings.shutdown_s,
        )
        super().__init__(config)

    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        # A terminal or an init system signals the whole group; only the supervisor reacts.
        signal.set_wakeup_fd(-1)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: None)
        return contextlib.nullcontext()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._runtime.deployment_manager.refresh_deployments()
        self._background_task = asyncio.create_task(self._runtime.run_background_tasks())
        await super().startup(sockets=[])
        gc.freeze()  # Start-up objects are permanent, so the collector need not scan them.
        self._channel.sendall(READY)
        self._channel.setblocking(False)
        asyncio.get_running_loop().add_reader(self._channel, self._receive_connection)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:
            for connection in list(self.server_state.connections):
                assert isinstance(connection, HttpProtocol)
                connection.abort_if_stalled(self._worker_config.settings.client_silence_s)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._runtime.job_scheduler.stop()
        self._background_task.cancel()
        self._worker_config.database.close()

    def _receive_connection(self) -> None:
        try:
            message, descriptors, _, _ = socket.recv_fds(self._channel, 1, 1)
        except ConnectionError:
            message, descriptors = b"", []
        if not message:
            asyncio.get_running_loop().remove_reader(self._channel)
            self.should_exit = True
        elif descriptors:
            task = asyncio.create_task(
                self._accept_connection(socket.socket(fileno=descriptors[0]))
            )
            self._accept_tasks.add(task)
            task.add_done_callback(self._accept_tasks.discard)
        else:  # This process is out of descriptors, and the kernel dropped the connection.
            self._count_closed_connection()

    async def _accept_connection(self, client_socket: socket.socket) -> None:
        connection = HttpProtocol(self.config, self.server_state, {})
        try:
            client_socket.set_inheritable(False)
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(
                lambda: connection, client_socket, ssl=self._worker_config.tls_context
            )
        except OSError:  # The client disconnected, or the TLS handshake failed.
            client_socket.close()
        if connection in self.server_state.connections:
            connection.on_closed = self._count_closed_connection
        else:
            self._count_closed_connection()

    def _count_closed_connection(self) -> None:
        self._worker_config.shared_state.closed_connection_counts[self._slot] += 1
