"""The GPU pipeline, with fake engines in place of a GPU."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from demur_scoring import file_scorer, scorer
from demur_scoring.engines import ipc_client, ipc_server
from demur_scoring.engines.factory import create_engine
from demur_scoring.engines.ipc_client import EngineClient, create_socket_pair
from demur_scoring.outputs import EngineOutputs
from tests.support.models import SIZE_PX, make_model, make_tile_png
from tests.support.server import wait_until


class BlockingEngine:
    """`infer` blocks until the test releases a permit. Both logits are the image's first byte."""

    device = "cuda"
    batch_sizes = (4,)
    embedding_width = 0

    def __init__(self):
        self.started_sizes = queue.SimpleQueue()
        self.permits = threading.Semaphore(0)

    def infer(self, images):
        self.started_sizes.put(len(images))
        assert self.permits.acquire(timeout=30)
        logits = np.float32([[image[0, 0, 0]] * 2 for image in images])
        return EngineOutputs.from_array("softmax", logits)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


def test_two_batches_overlap_and_pending_requests_are_merged(model, monkeypatch):
    engine, sent_requests = BlockingEngine(), []
    monkeypatch.setattr(ipc_server, "create_verified_engine", lambda *_, **__: engine)
    receive_reply = ipc_client._receive_reply

    def record_request(connection):
        sent_requests.append(connection)
        return receive_reply(connection)

    client_socket, server_socket = create_socket_pair()
    with server_socket, ThreadPoolExecutor(9) as pool, client_socket:
        server = pool.submit(ipc_server.EngineServer("cuda").serve, server_socket)
        clients = [EngineClient(model, client_socket) for _ in range(8)]
        monkeypatch.setattr(ipc_client, "_receive_reply", record_request)

        def submit_image(index):
            return pool.submit(clients[index].infer, np.full((1, SIZE_PX, SIZE_PX, 3), index, "u1"))

        futures = []
        for index in range(2):
            futures.append(submit_image(index))
            assert engine.started_sizes.get(timeout=30) == 1
        futures += map(submit_image, range(2, 8))
        wait_until(lambda: len(sent_requests) == 8)
        for expected_size in (4, 2):
            engine.permits.release()
            assert engine.started_sizes.get(timeout=30) == expected_size
        engine.permits.release(2)
        assert [future.result().logits.tolist() for future in futures] == [
            [[index, index]] for index in range(8)
        ]
        client_socket.close()
        assert server.result(30) is None


def test_worker_processes_give_identical_scores(model, tmp_path, monkeypatch):
    contents = [make_tile_png(index / 30 - 0.99, index) for index in range(60)]
    contents[3], contents[17] = b"not an image", make_tile_png(0, size_px=8)
    paths = [tmp_path / f"{index}.png" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    expected = file_scorer.FileScorer(model, "cpu").score_files(paths)
    assert [index for index, score in enumerate(expected) if score.reason] == [3, 17]

    engine = create_engine(model, "cpu", 1)
    engine.device = "cuda"
    monkeypatch.setattr(scorer, "create_verified_engine", lambda *_: engine)
    monkeypatch.setattr(file_scorer, "_MIN_FILES_FOR_PROCESSES", len(paths))
    monkeypatch.setattr(file_scorer, "get_available_cpu_count", lambda: 2)
    monkeypatch.setattr(file_scorer, "try_decode_file", None)  # Only a worker can decode now.
    scores = file_scorer.FileScorer(model, "cuda").score_files(paths)
    assert list(map(repr, scores)) == list(map(repr, expected))  # NaN is unequal to itself.
