import httpx
import pytest

from tests.support.background_load import run_background_load
from tests.support.certified import make_certificate
from tests.support.models import make_tile_png
from tests.support.nginx import NGINX, run_nginx
from tests.support.server import Server, make_auth_headers, wait_until


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
def test_replicas_behind_nginx_share_state_and_fail_over(tmp_path, certified, postgres):
    shared_settings = {"database_url": postgres.create_schema_url(), "job_silence_s": 2}
    with (
        Server(tmp_path / "first", **shared_settings, **certified.settings) as first,
        Server(
            tmp_path / "second", **shared_settings
        ) as second,  # It gets the model from the database.
        run_nginx(tmp_path, [first.url, second.url]) as url,
    ):
        key = first.http.post("/v1/admin/keys", json={"name": "scanner"}).json()
        stricter = make_certificate(certified.model.fingerprint, threshold=0.95)
        with run_background_load(url, key["key"]) as load:
            first.http.post("/v1/admin/certificates", content=stricter.to_json())
            second.http.post(f"/v1/admin/certificates/{stricter.id}/activate").raise_for_status()
            wait_until(lambda: first.http.get("/readyz").json()["certificate"] == stricter.id, 10)
            load.wait_for_decisions()
        assert not load.failures
        assert load.decisions[-1]["guarantee"]["certificate"] == stricter.id

        first.http.delete(f"/v1/admin/keys/{key['id']}").raise_for_status()
        path = f"/v1/decisions/{load.decisions[0]['id']}"
        wait_until(
            lambda: second.http.get(path, headers=make_auth_headers(key["key"])).status_code == 401,
            10,
        )

        form = {"files": {"scores": b"y_true,probability\n1,0.9"}, "data": {"target": "fnr<=0.1"}}
        job_path = first.http.post("/v1/admin/calibrations", **form).headers["location"]
        first.kill()
        wait_until(
            lambda: second.http.get(job_path).json()["status"] == "failed", description="the job"
        )
        assert second.http.get(job_path).json()["error_code"] == "interrupted"
        with httpx.Client(headers=make_auth_headers(second.admin_key), trust_env=False) as http:
            for _ in range(2):
                http.post(f"{url}/v1/predict", content=make_tile_png(1)).raise_for_status()
        assert second.run_command("audit", "verify").returncode == 0
