"""A calibration job fits an out-of-distribution check, which the service then applies."""

import io

import polars as pl
from PIL import Image

from tests.service.api.test_calibrations import (
    get_issued_certificate,
    submit_calibration,
    zip_directory,
)
from tests.support.images import encode_with_pillow
from tests.support.jobs import wait_for_job
from tests.support.models import make_tile_pixels, make_tile_png, write_labelled_directory
from tests.support.server import Server, wait_until
from tests.support.site_traffic import label_decisions, send_tiles


def test_fitted_check_is_served_and_exported_scores_keep_the_drift_test(certified, tmp_path):
    archive = zip_directory(write_labelled_directory(tmp_path / "tiles", 500))
    Image.fromarray(make_tile_pixels(0.8)[..., [1, 0, 2]]).save(shifted := io.BytesIO(), "PNG")

    with Server(tmp_path, workers=1, **certified.settings) as server:
        http = server.http

        def predict(image):
            return http.post("/v1/predict", content=image).raise_for_status().json()

        assert predict(shifted.getvalue())["reason"] is None
        job = submit_calibration(http, images=archive, target="risk<=0.1", unit="image")
        certificate = get_issued_certificate(http, wait_for_job(http, job))
        assert (certificate["data"]["cases"], certificate["data"]["withheld"]) == (400, 100)
        http.post(f"/v1/admin/certificates/{certificate['id']}/activate").raise_for_status()
        http.patch("/v1/admin/watch/settings", json={"audit_rate": 1}).raise_for_status()
        rejected = predict(shifted.getvalue())
        assert (rejected["decision"], rejected["reason"]) == ("abstain", "unfamiliar")
        assert (rejected["confidence"], rejected["guarantee"]["status"]) == (None, "active")
        assert predict(make_tile_png(0.8, 1))["decision"] == "tumor"

        def export_scores():
            return http.get("/v1/admin/watch/scores", params={"unlabelled_as_wrong": True})

        wait_until(lambda: export_scores().is_success)
        exported = pl.read_csv(export_scores().content)
        assert set(exported["ood_check"]) == {certificate["ood_check_id"]}
        assert exported["reason"].to_list() == ["unfamiliar", None]
        assert exported["ood_distance"][1] <= 1 < exported["ood_distance"][0]

        decisions = send_tiles(server, server.admin_key, range(150))
        label_decisions(server, decisions)
        table = pl.read_csv(export_scores().content).tail(len(decisions)).write_csv().encode()
        job = submit_calibration(http, scores=table, target="risk<=0.1", unit="image")
        recalibrated = get_issued_certificate(http, wait_for_job(http, job))
        assert recalibrated["ood_check_id"] == certificate["ood_check_id"]
        http.post(f"/v1/admin/certificates/{recalibrated['id']}/activate").raise_for_status()
        assert send_tiles(server, server.admin_key, range(200, 260))[-1].guarantee.bounds
        tiles = [make_tile_pixels(0.8, seed)[..., [1, 0, 2]] for seed in range(150)]
        files = [("file", encode_with_pillow(tile)) for tile in tiles]
        results = http.post("/v1/predict/batch", files=files).json()["results"]
        assert results[-1]["guarantee"]["status"] == "drifted"
        assert export_scores().text.count("unfamiliar") > len(tiles)
