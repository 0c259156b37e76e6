"""Fault injection into real server processes."""

import contextlib
import json
import os
import resource
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from tests.support.background_load import run_background_load
from tests.support.models import make_tile_png
from tests.support.server import Server, wait_until

TUMOR_PNG = make_tile_png(1)


def read_logged_ids(server):
    lines = server.run_command("audit", "export", "--kind", "decision").stdout.splitlines()
    return {json.loads(line)["id"] for line in lines}


def open_connection(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)


def build_request_head(server):
    return (
        f"POST /v1/predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(TUMOR_PNG)}\r\n"
        f"Authorization: Bearer {server.admin_key}\r\n\r\n"
    ).encode()


def post_prediction(server):
    return server.http.post("/v1/predict", content=TUMOR_PNG)


def wait_until_ready(server):
    wait_until(lambda: server.http.get("/readyz").is_success, description="readiness")


def test_returned_decisions_are_logged_after_sigkill(tmp_path, certified):
    server = Server(tmp_path, workers=2, **certified.settings)
    with server, run_background_load(server.url, server.admin_key) as load:
        killed_pid = server.worker_pids[0]
        os.kill(killed_pid, signal.SIGKILL)
        wait_until(
            lambda: len(set(server.worker_pids) - {killed_pid}) == 2, description="a new worker"
        )
        load.wait_for_decisions()
        server.kill()
    with server:
        assert {decision["id"] for decision in load.decisions} <= read_logged_ids(server)
        assert post_prediction(server).is_success
        assert server.run_command("audit", "verify").returncode == 0


def test_sigterm_finishes_in_flight_request(tmp_path, certified):
    with Server(tmp_path, **certified.settings) as server, open_connection(server) as connection:
        connection.sendall(build_request_head(server) + TUMOR_PNG[:100])
        post_prediction(server).raise_for_status()
        os.killpg(server.process.pid, signal.SIGTERM)

        def is_refusing():
            with socket.socket() as probe:
                return probe.connect_ex(connection.getpeername()) != 0

        wait_until(is_refusing)
        connection.sendall(TUMOR_PNG[100:])
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
        assert server.process.wait(30) == 0


@pytest.fixture(scope="module")
def limited_server(tmp_path_factory, certified):
    directory = tmp_path_factory.mktemp("limited")
    with Server(directory, queue_size=2, client_silence_s=1, **certified.settings) as server:
        yield server


def test_full_queue_returns_429_and_probes_succeed(limited_server):
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(open_connection(limited_server)) for _ in range(40)]
        post_prediction(limited_server).raise_for_status()
        [worker_pid] = limited_server.worker_pids
        os.kill(
            worker_pid, signal.SIGSTOP
        )  # So that all arrive in one iteration of its event loop.
        for connection in connections:
            connection.sendall(build_request_head(limited_server) + TUMOR_PNG)
        os.kill(worker_pid, signal.SIGCONT)
        assert limited_server.http.get("/readyz").is_success
        responses = [connection.recv(4096) for connection in connections]
    statuses = Counter(int(response.split()[1]) for response in responses)
    assert statuses.keys() == {200, 429}
    assert all(b"retry-after: 1" in response for response in responses if b" 429 " in response)


def test_idle_clients_time_out_without_blocking_others(limited_server):
    head = build_request_head(limited_server)
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(open_connection(limited_server)) for _ in range(9)]
        for connection, partial_request in zip(
            connections, [b"", head[:20], head + b"x"] * 3, strict=True
        ):
            connection.sendall(partial_request)
        assert post_prediction(limited_server).is_success
        for connection in connections:
            with contextlib.suppress(ConnectionResetError):
                assert connection.recv(1) == b""
    assert "Traceback" not in limited_server.output


def test_oversized_headers_return_400(limited_server):
    with open_connection(limited_server) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nHost: " + b"x" * 66_000)
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


def test_write_failure_returns_503_and_recovers(limited_server):
    [worker_pid] = limited_server.worker_pids
    earlier_id = post_prediction(limited_server).json()["id"]
    original_limits = resource.prlimit(worker_pid, resource.RLIMIT_FSIZE)
    resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, (4096, original_limits[1]))
    try:
        problem = post_prediction(limited_server).json()
        assert (problem["status"], problem["code"]) == (503, "storage_unavailable")
        assert limited_server.http.get("/readyz").status_code == 503
        assert limited_server.http.get("/healthz").is_success
    finally:
        resource.prlimit(worker_pid, resource.RLIMIT_FSIZE, original_limits)
    wait_until_ready(limited_server)
    assert {earlier_id, post_prediction(limited_server).json()["id"]} <= read_logged_ids(
        limited_server
    )


def test_no_decision_is_returned_while_database_is_locked_or_down(tmp_path, certified, postgres):
    url = postgres.create_schema_url()
    with Server(tmp_path, database_url=url, **certified.settings) as server:
        with ThreadPoolExecutor(1) as pool, psycopg.connect(url) as blocker:
            blocker.execute("LOCK TABLE audit")
            pending = pool.submit(post_prediction, server)
            wait_until(lambda: blocker.execute("SELECT FROM pg_locks WHERE NOT granted").rowcount)
            assert not pending.done()
        decision_ids = {pending.result().json()["id"]}
        postgres.stop()
        try:
            assert post_prediction(server).json()["code"] == "storage_unavailable"
            assert server.http.get("/readyz").status_code == 503
        finally:
            postgres.start()
        wait_until_ready(server)
        decision_ids.add(post_prediction(server).json()["id"])
        assert read_logged_ids(server) == decision_ids


def test_worker_loads_no_library_that_only_jobs_need(limited_server):
    post_prediction(limited_server).raise_for_status()
    [worker_pid] = limited_server.worker_pids
    mapped_files = Path(f"/proc/{worker_pid}/maps").read_text()
    libraries = ("openvino", "polars", "matplotlib", "libtorch")
    assert [name for name in libraries if name in mapped_files] == ["openvino"]
