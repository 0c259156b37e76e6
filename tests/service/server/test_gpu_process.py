import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from demur_scoring.scorer import Scorer
from tests.support.certified import make_certified_model
from tests.support.models import make_tile_png
from tests.support.server import Server, wait_until

TILES = [make_tile_png(index / 100 - 0.99, index) for index in range(200)]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
LARGE_MODEL_SCRIPT = "from demur_scoring.model import weights; weights.LARGE_WEIGHTS_BYTES = 0"


def request_confidences(server):
    def request_confidence(tile):
        return server.http.post("/v1/predict", content=tile).raise_for_status().json()["confidence"]

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(request_confidence, TILES))


def find_pids_with_library(library, server):
    return [
        pid
        for pid in server.worker_pids
        if any(library in mapping.path for mapping in psutil.Process(pid).memory_maps())
    ]


@pytest.mark.parametrize(
    ("device", "library"),
    [("cpu", "intel_cpu_plugin"), pytest.param("cuda", "libtorch", marks=NEEDS_GPU)],
)
def test_shared_engine_restarts_without_failing_requests(tmp_path, device, library):
    certified = make_certified_model(tmp_path)
    expected = [score.confidence for score in Scorer(certified.model, "cpu").score_images(TILES)]
    server = Server(tmp_path, **certified.settings, device=device, workers=3)
    if device == "cpu":  # The same processes, with the CPU engine instead of the GPU's.
        (tmp_path / "sitecustomize.py").write_text(LARGE_MODEL_SCRIPT)
        python_path = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        server.environment["PYTHONPATH"] = os.pathsep.join(python_path)
    with server:
        assert server.http.get("/readyz").json()["device"] == device
        assert request_confidences(server) == pytest.approx(expected, abs=1e-4)
        [first_pid] = find_pids_with_library(library, server)
        os.kill(first_pid, signal.SIGKILL)
        assert request_confidences(server) == pytest.approx(expected, abs=1e-4)
        [second_pid] = find_pids_with_library(library, server)
        assert second_pid != first_pid
        orphan = psutil.Process(second_pid)
        server.process.kill()
        wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)
