import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest

from demur_core.errors import ModelError
from demur_scoring.engines.factory import create_verified_engine, resolve_device
from demur_scoring.engines.ipc_client import EngineClient, create_socket_pair
from demur_scoring.export.quantization import convert_to_fp16
from tests.support.models import make_model, make_one_channel_model, make_tile_pixels
from tests.support.server import wait_until

SERVER_SCRIPT = """
import socket, sys
from demur_scoring.engines.ipc_server import EngineServer
EngineServer("auto").serve(socket.socket(fileno=int(sys.argv[1])))
"""
SIZE_PX = 16  # fp16 convolutions are slow on a CPU.
TILES = np.stack([make_tile_pixels(index / 32 - 0.99, index, SIZE_PX) for index in range(64)])


@pytest.fixture
def control_sockets():
    client_socket, server_socket = create_socket_pair()
    with client_socket, server_socket:
        yield client_socket, server_socket


@pytest.fixture
def start_server(control_sockets):
    servers, descriptor = [], control_sockets[1].fileno()

    def start_process():
        command = [sys.executable, "-c", SERVER_SCRIPT, str(descriptor)]
        servers.append(subprocess.Popen(command, pass_fds=[descriptor]))
        return servers[-1]

    yield start_process
    for server in servers:
        server.kill()
        server.wait()


def test_batched_clients_receive_their_own_outputs(tmp_path, control_sockets, start_server):
    start_server()
    # fp16 runs in batches on a CPU too, and its outputs do not depend on the batch.
    models = [
        convert_to_fp16(
            make_model(tmp_path / f"{seed}", seed, size_px=SIZE_PX),
            tmp_path / f"fp16-{seed}",
            resolve_device("auto"),
        )
        for seed in range(2)
    ]
    local_engines = [create_verified_engine(model, "auto", 1) for model in models]
    clients = [EngineClient(model, control_sockets[0]) for model in models]
    assert clients[0].batch_sizes == (32,)
    assert local_engines[0].batch_sizes[-1] >= 64
    rng = np.random.default_rng(0)
    expected = [engine.infer(TILES).logits for engine in local_engines]
    embeddings = [engine.infer(TILES).embedding for engine in local_engines]
    calls = [(index % 2, rng.integers(len(TILES), size=rng.integers(1, 33))) for index in range(40)]
    with ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(lambda call: clients[call[0]].infer(TILES[call[1]]), calls))
    for (model_index, rows), result in zip(calls, outputs, strict=True):
        np.testing.assert_array_equal(result.logits, expected[model_index][rows])
        assert not np.allclose(result.logits, expected[1 - model_index][rows])
        np.testing.assert_allclose(result.embedding, embeddings[model_index][rows], atol=1e-6)


def test_float_pixels_cross_shared_memory_unrounded(tmp_path, control_sockets, start_server):
    start_server()
    model = make_one_channel_model(tmp_path)
    images = np.random.default_rng(0).uniform(0, 255, (1, 32, 40, 1)).astype(np.float32)
    local_engine = create_verified_engine(model, "auto", 1)
    logits = EngineClient(model, control_sockets[0]).infer(images).logits
    np.testing.assert_array_equal(logits, local_engine.infer(images).logits)
    assert not np.array_equal(logits, local_engine.infer(images.round()).logits)


def test_client_reconnects_to_restarted_server(tmp_path, control_sockets, start_server):
    first_server = start_server()
    engine = EngineClient(make_model(tmp_path, size_px=SIZE_PX), control_sockets[0])
    expected = engine.infer(TILES[:1])
    first_server.kill()
    first_server.wait()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(engine.infer, TILES[:1])
        start_server()
        np.testing.assert_array_equal(future.result().logits, expected.logits)


def test_model_error_fails_only_its_client(tmp_path, control_sockets, start_server):
    start_server()
    model = make_model(tmp_path, size_px=SIZE_PX)
    with pytest.raises(ModelError, match="changed"):
        EngineClient(replace(model, fingerprint="another"), control_sockets[0])
    assert EngineClient(model, control_sockets[0]).infer(TILES[:1]).logits.shape == (1, 2)


def test_server_releases_closed_channels_and_exits_after_last_client(
    tmp_path, control_sockets, start_server
):
    server = start_server()

    def count_pixel_buffers():
        return sum(
            "memfd:pixels" in mapping.path for mapping in psutil.Process(server.pid).memory_maps()
        )

    engine = EngineClient(make_model(tmp_path, size_px=SIZE_PX), control_sockets[0])
    assert count_pixel_buffers() == 1
    del engine
    wait_until(lambda: not count_pixel_buffers())
    control_sockets[0].close()
    assert server.wait(60) == 0
