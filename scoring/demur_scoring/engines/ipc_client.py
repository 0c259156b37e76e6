"""The client of `ipc_server`: an engine whose network runs in another process."""

import pickle
import socket
from collections import deque

import numpy as np

from demur_scoring.engines.base import ImageBatch
from demur_scoring.engines.ipc_server import MAX_MESSAGE_BYTES, Handshake, SharedMemoryChannel
from demur_scoring.engines.pixel_buffer import create_memory_file, map_pixel_buffer
from demur_scoring.model.artifact import Model
from demur_scoring.outputs import EngineOutputs


def create_socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return the client's socket and the server's. With no address, they can only be inherited."""
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class EngineClient:
    """An Engine with one channel for each concurrent caller. It reconnects to a restarted server.

    Args:
        model: The server loads it from `model.directory`.
        control_socket: The client's socket of `create_socket_pair`.

    Raises:
        ModelError: The server cannot load or verify `model`.
    """

    device: str
    batch_sizes: tuple[int, ...]
    embedding_width: int

    def __init__(self, model: Model, control_socket: socket.socket) -> None:
        self._control_socket = control_socket
        self._kind = model.kind
        self._handshake = Handshake(
            str(model.directory), model.fingerprint, model.preprocessing.input_format
        )
        self._idle_channels = deque([self._connect()])

    def infer(self, images: ImageBatch) -> EngineOutputs:
        try:
            return self._send_request(self._idle_channels.pop(), images)
        except IndexError, ConnectionError:  # No channel is idle, or its server has exited.
            return self._send_request(self._connect(), images)

    def _send_request(self, channel: SharedMemoryChannel, images: ImageBatch) -> EngineOutputs:
        for index, image in enumerate(images):
            channel.pixels[index] = image
        channel.connection.send(bytes([len(images)]))
        outputs = np.frombuffer(_receive_reply(channel.connection), np.float32)
        self._idle_channels.append(channel)
        rows = outputs.reshape(len(images), -1)
        return EngineOutputs.from_array(self._kind, rows, self.embedding_width)

    def _connect(self) -> SharedMemoryChannel:
        client_socket, server_socket = create_socket_pair()
        with client_socket, create_memory_file() as memory:
            with server_socket:
                descriptors = [server_socket.fileno(), memory.fileno()]
                socket.send_fds(self._control_socket, [pickle.dumps(self._handshake)], descriptors)
            reply = pickle.loads(_receive_reply(client_socket))
            if isinstance(reply, Exception):
                raise reply
            self.device, max_image_count, self.embedding_width = reply
            self.batch_sizes = (max_image_count,)
            pixels = map_pixel_buffer(
                memory.fileno(), max_image_count, self._handshake.input_format
            )
            return SharedMemoryChannel(client_socket.dup(), pixels)


def _receive_reply(connection: socket.socket) -> bytes:
    if reply := connection.recv(MAX_MESSAGE_BYTES):
        return reply
    raise ConnectionResetError("the engine server closed the connection")
