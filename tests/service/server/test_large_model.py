import os
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from demur_scoring.export.onnx_import import import_onnx
from demur_scoring.export.options import ImportOptions
from tests.support.certified import make_certificate
from tests.support.models import LABELS, make_tile_pixels, make_tile_png
from tests.support.server import Server

INPUT_WIDTH, HIDDEN_WIDTH = 3 * 32 * 32, 5500  # Just over `LARGE_WEIGHTS_BYTES`.


def make_large_model(directory):
    """Return a model of two matrix products, and the single matrix that equals them."""
    rng = np.random.default_rng(0)
    first = (rng.random((INPUT_WIDTH, HIDDEN_WIDTH), np.float32) - 0.5) / 20
    second = (rng.random((HIDDEN_WIDTH, 2), np.float32) - 0.5) / 10
    nodes = [
        helper.make_node("Flatten", ["image"], ["row"]),
        helper.make_node("MatMul", ["row", "first"], ["hidden"]),
        helper.make_node("MatMul", ["hidden", "second"], ["logits"]),
    ]
    graph = helper.make_graph(
        nodes,
        "large",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 32, 32])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, 2])],
        [numpy_helper.from_array(first, "first"), numpy_helper.from_array(second, "second")],
    )
    proto = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(proto, directory / "net.onnx")
    options = ImportOptions(labels=LABELS, mean=(0.5,) * 3, std=(0.25,) * 3)
    return import_onnx(directory / "net.onnx", options, directory / "model"), first @ second


def test_one_engine_process_serves_all_workers(tmp_path, certified):
    model, matrix = make_large_model(tmp_path)
    certificate = make_certificate(model.fingerprint)
    with zipfile.ZipFile(archive := tmp_path / "model.zip", "w") as file:
        for path in model.directory.iterdir():
            file.write(path, path.name)

    def check_prediction(seed):
        image = (make_tile_pixels(0.5, seed).transpose(2, 0, 1) / 255 - 0.5) / 0.25
        logits = image.ravel() @ matrix
        response = server.http.post(
            "/v1/predict?policy=everything", content=make_tile_png(0.5, seed)
        )
        expected = 1 / (1 + np.exp(-abs(logits[1] - logits[0])))
        assert response.json()["confidence"] == pytest.approx(expected, abs=1e-4)

    with Server(tmp_path, workers=2, **certified.settings) as server:
        post, worker_pids = server.http.post, server.worker_pids
        assert len(worker_pids) == 2
        post("/v1/admin/models", files={"model": archive.read_bytes()}).raise_for_status()
        post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()
        post(f"/v1/admin/certificates/{certificate.id}/activate").raise_for_status()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check_prediction, range(12)))
        [engine_pid] = set(server.worker_pids) - set(worker_pids)
        os.kill(engine_pid, signal.SIGKILL)
        check_prediction(12)
        assert "the engine process exited" in server.output
