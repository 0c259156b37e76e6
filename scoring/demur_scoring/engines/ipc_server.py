"""An inference server that batches the images of several processes.

Processes that each opened the GPU would be time-sliced on it, with small batches and a copy of
torch each. On a CPU, each would hold its own copy of a large model. `ipc_client` is its client.
"""

import contextlib
import os
import pickle
import queue
import selectors
import socket
import threading
import traceback
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from demur_core.errors import DemurError, ModelError
from demur_scoring.cpu_count import get_available_cpu_count
from demur_scoring.engines.base import GPU_CONCURRENCY, Engine
from demur_scoring.engines.factory import create_verified_engine
from demur_scoring.engines.pixel_buffer import map_pixel_buffer
from demur_scoring.images.input_format import InputFormat, InputPixels
from demur_scoring.model.artifact import Model

MAX_MESSAGE_BYTES = 2**16
# Requests are merged into larger batches. Small ones bound each channel's memory.
_MAX_REQUEST_IMAGES = 32


class Handshake(NamedTuple):
    """Sent on the control socket, with the descriptors of a socket and of a memory file."""

    model_directory: str
    fingerprint: str
    input_format: InputFormat


@dataclass(frozen=True)
class SharedMemoryChannel:
    """A request is one byte, the number of images in `pixels`; the reply is their outputs."""

    connection: socket.socket
    pixels: InputPixels

    def __del__(self) -> None:
        self.connection.close()


class _Request(NamedTuple):
    engine: Engine
    channel: SharedMemoryChannel
    image_count: int


class EngineServer:
    """Keeps an engine for as long as a client has a channel to it.

    Each batching thread dequeues all pending requests, and never waits for more. While
    one thread's batch is computed, the other's is collected, copied and uploaded. The images of a
    CPU engine go to a pool with one thread for each core.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._engines: WeakValueDictionary[str, Engine] = WeakValueDictionary()
        self._load_lock = threading.Lock()
        self._poll_lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._pending: deque[_Request] = deque()

    def serve(self, control_socket: socket.socket) -> None:
        """Serve until every client has closed the other end of `control_socket`.

        An engine's failure is raised, since a process cannot continue after a CUDA error.
        """
        self._selector.register(control_socket, selectors.EVENT_READ)
        errors: queue.SimpleQueue[Exception] = queue.SimpleQueue()

        cpu_pool = ThreadPoolExecutor(get_available_cpu_count(), "cpu-inference")

        def run_reporting_errors(function: Callable[..., None], *arguments: object) -> None:
            try:
                function(*arguments)
            except Exception as error:
                errors.put(error)

        def dispatch_batch(requests: list[_Request]) -> None:
            if requests[0].engine.device == "cpu":
                cpu_pool.submit(run_reporting_errors, _run_batch, requests)
            else:
                _run_batch(requests)

        def run_batches() -> None:
            while True:
                dispatch_batch(self._dequeue_batch(control_socket))

        for _ in range(GPU_CONCURRENCY):
            threading.Thread(
                target=run_reporting_errors, args=(run_batches,), name="batcher", daemon=True
            ).start()
        error = errors.get()
        cpu_pool.shutdown(cancel_futures=True)
        if not isinstance(error, _ControlSocketClosedError):
            raise error
        self._close_channels(control_socket)

    def _close_channels(self, control_socket: socket.socket) -> None:
        with self._poll_lock:
            for key in self._selector.get_map().values():
                if key.fileobj is not control_socket:
                    key.data[1].connection.close()

    def _dequeue_batch(self, control_socket: socket.socket) -> list[_Request]:
        """Dequeue the oldest request, and those for the same engine that fit into its batch."""
        with self._poll_lock:
            if self._pending:
                self._poll_once(control_socket, timeout_s=0)
            while not self._pending:
                self._poll_once(control_socket, timeout_s=None)
            engine = self._pending[0].engine
            batch, free_count = [], engine.batch_sizes[-1]
            for _ in range(len(self._pending)):
                request = self._pending.popleft()
                if request.engine is engine and request.image_count <= free_count:
                    batch.append(request)
                    free_count -= request.image_count
                else:
                    self._pending.append(request)
            return batch

    def _poll_once(self, control_socket: socket.socket, timeout_s: float | None) -> None:
        for key, _ in self._selector.select(timeout_s):
            if key.fileobj is control_socket:
                message, descriptors, _, _ = socket.recv_fds(control_socket, MAX_MESSAGE_BYTES, 2)
                if not message:
                    raise _ControlSocketClosedError
                arguments = (pickle.loads(message), *descriptors)
                threading.Thread(target=self._accept_client, args=arguments, daemon=True).start()
                continue
            engine, channel = key.data
            try:
                message = channel.connection.recv(1)
            except ConnectionError:
                message = b""
            if message:
                self._pending.append(_Request(engine, channel, message[0]))
            else:
                self._selector.unregister(channel.connection)

    def _accept_client(
        self, handshake: Handshake, socket_descriptor: int, memory_descriptor: int
    ) -> None:
        """Runs on its own thread, so that other models are served while this one loads."""
        with (
            contextlib.suppress(ConnectionError),
            socket.socket(fileno=socket_descriptor) as connection,
            os.fdopen(memory_descriptor, "rb"),
        ):
            try:
                engine = self._engines.get(handshake.fingerprint) or self._load_engine(handshake)
            except DemurError as error:
                connection.send(pickle.dumps(error))
            except Exception:
                traceback_text = traceback.format_exc()[-MAX_MESSAGE_BYTES // 8 :]
                connection.send(pickle.dumps(RuntimeError(traceback_text)))
            else:
                max_image_count = min(engine.batch_sizes[-1], _MAX_REQUEST_IMAGES)
                pixels = map_pixel_buffer(
                    memory_descriptor, max_image_count, handshake.input_format
                )
                channel = SharedMemoryChannel(connection.dup(), pixels)
                self._selector.register(channel.connection, selectors.EVENT_READ, (engine, channel))
                reply = engine.device, max_image_count, engine.embedding_width
                connection.send(pickle.dumps(reply))

    def _load_engine(self, handshake: Handshake) -> Engine:
        with self._load_lock:
            if engine := self._engines.get(handshake.fingerprint):
                return engine
            model = Model.load(handshake.model_directory)
            if model.fingerprint != handshake.fingerprint:
                raise ModelError("the model's directory was changed while it was in use")
            engine = create_verified_engine(model, self._device, thread_count=1)
            self._engines[model.fingerprint] = engine
            return engine


class _ControlSocketClosedError(Exception):
    """Every client has closed the control socket."""


def _run_batch(requests: list[_Request]) -> None:
    images = [image for _, channel, count in requests for image in channel.pixels[:count]]
    outputs = requests[0].engine.infer(images).to_array(with_embedding=True)
    start = 0
    for _, channel, image_count in requests:
        with contextlib.suppress(ConnectionError):
            channel.connection.send(outputs[start : start + image_count].tobytes())
        start += image_count
