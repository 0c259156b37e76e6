"""Revocation on a real service with two workers, on SQLite and on PostgreSQL."""

import json
from contextlib import ExitStack

import httpx
import pytest

from tests.support.server import Server, make_auth_headers, wait_until


def test_revoked_key_is_refused_on_every_connection(server, http, new_key):
    key = new_key()
    with ExitStack() as stack:
        # The supervisor dispatches by least connections, so these reach both workers.
        options = {
            "base_url": server.url,
            "headers": make_auth_headers(key["key"]),
            "trust_env": False,
        }
        clients = [stack.enter_context(httpx.Client(**options)) for _ in range(8)]
        assert [client.get("/v1/key").status_code for client in clients] == [200] * 8
        http.delete(f"/v1/admin/keys/{key['id']}").raise_for_status()
        assert [client.get("/v1/key").json()["code"] for client in clients] == ["key_revoked"] * 8


@pytest.mark.parametrize("is_form", [False, True])
def test_key_revoked_during_upload_creates_no_job(server, http, new_key, is_form):
    key, uploads = new_key(), server.home / "uploads"
    job_count = len(http.get("/v1/slides").json()["slides"])

    def iter_body():
        yield b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\nslide'
        wait_until(lambda: any(uploads.glob("*")), description="the upload's start")
        http.delete(f"/v1/admin/keys/{key['id']}").raise_for_status()
        yield b"\r\n--b--\r\n"

    headers = make_auth_headers(key["key"])
    if is_form:
        headers["Content-Type"] = "multipart/form-data; boundary=b"
    wait_until(lambda: not any(uploads.glob("*")), description="earlier uploads' clean-up")
    response = http.post("/v1/slides", content=iter_body(), headers=headers)
    assert (response.status_code, response.json()["code"]) == (401, "key_revoked")
    assert len(http.get("/v1/slides").json()["slides"]) == job_count
    wait_until(lambda: not any(uploads.glob("*")), description="the clean-up")


def test_last_admin_key_is_revoked_only_with_confirmation(tmp_path, certified):
    server = Server(tmp_path, admin_key=None, **certified.settings)
    created = server.run_command("keys", "create", "--new-database", "--role", "admin", "--json")
    key = json.loads(created.stdout)
    with server:
        server.http.headers.update(make_auth_headers(key["key"]))
        path = f"/v1/admin/keys/{key['id']}"
        refused = server.http.delete(path)
        assert (refused.status_code, refused.json()["code"]) == (409, "last_admin_key")
        assert server.http.delete(path, params={"confirm": True}).json()["status"] == "revoked"
        assert server.http.get("/v1/key").status_code == 401
