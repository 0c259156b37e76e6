"""Size, expiry and erasure of the images that are stored for review."""

import asyncio
import io
import shutil
import threading
from contextlib import closing

import numpy as np
import psycopg
import pytest
from PIL import Image

from demur_core.errors import UnavailableError
from demur_service.fair_executor import Requester, current_requester
from demur_service.files import disk_reserve
from demur_service.monitoring.review_images import run_decoder, store_images
from demur_service.settings import Settings
from demur_service.storage.database import Database
from demur_service.storage.schema import review_images
from tests.support.models import make_tile_png
from tests.support.server import wait_until

ERASURE_TIMEOUT_S = 15


def get_image(driver, decision):
    return driver.http.get(f"/v1/reviews/{decision['id']}/image")


def list_files_containing(directory, fragments):
    contents = {path.name: path.read_bytes() for path in directory.glob("*") if path.is_file()}
    return [name for name, content in contents.items() if any(f in content for f in fragments)]


def get_table_size_bytes(database_url):
    with psycopg.connect(database_url) as connection:
        query = (
            "SELECT pg_relation_size(oid) + pg_relation_size(reltoastrelid) "
            "FROM pg_class WHERE oid = 'review_images'::regclass"
        )
        return connection.execute(query).fetchone()[0]


def test_expired_images_are_removed_from_the_database_files(driver):
    driver.update_settings(keep_images_s=3600)
    decisions = driver.predict_tiles(1, 5)
    pngs = [get_image(driver, decision).raise_for_status().content for decision in decisions]
    # Far shorter than a database page, so that most fragments do not span two pages.
    fragments = [png[start : start + 32] for png in pngs for start in range(64, len(png) - 64, 256)]
    database_url = driver.server.environment.get("DEMUR_DATABASE_URL")

    def is_on_disk():
        if database_url:
            return get_table_size_bytes(database_url) > 0
        return bool(list_files_containing(driver.server.home, fragments))

    assert is_on_disk()
    for keep_images_s, expected in ((600, 0), (0, 5)):
        counts = driver.http.get("/v1/admin/watch/images", params={"keep_images_s": keep_images_s})
        assert counts.json() == {"stored": 5, "expiring": expected}
    driver.update_settings(keep_images_s=1)
    wait_until(lambda: not is_on_disk(), timeout_s=1 + ERASURE_TIMEOUT_S, description="the erasure")
    assert get_image(driver, decisions[0]).status_code == 404


def test_a_large_image_is_stored_downscaled(driver):
    driver.update_settings(keep_images_s=3600)
    noise = np.random.default_rng(0).integers(0, 256, (1500, 3000, 3), dtype=np.uint8)
    Image.fromarray(noise).save(jpeg := io.BytesIO(), "JPEG")
    decision = driver.http.post("/v1/predict", content=jpeg.getvalue()).json()
    assert decision["reason"] == "wrong_shape"
    png = get_image(driver, decision).content
    assert Image.open(io.BytesIO(png)).size == (1024, 512)
    assert len(png) < len(jpeg.getvalue())


@pytest.mark.parametrize(("reserved_fraction", "expected_ids"), [(0, ["valid"]), (1, [])])
def test_corrupt_images_and_images_within_the_disk_reserve_are_skipped(
    tmp_path, monkeypatch, reserved_fraction, expected_ids
):
    reserved_bytes = reserved_fraction * (shutil.disk_usage(tmp_path).total - 1)
    monkeypatch.setattr(disk_reserve, "RESERVED_DISK_BYTES", reserved_bytes)
    with closing(Database.open(Settings(home=tmp_path))) as database:
        asyncio.run(
            store_images(database, {"corrupt": make_tile_png(1)[:200], "valid": make_tile_png(1)})
        )
        with database.read() as connection:
            assert [row.id for row in connection.execute(review_images.select())] == expected_ids


def test_large_images_do_not_block_another_key_and_are_dropped_on_disconnect():
    Image.new("1", (1100, 1100)).save(file := io.BytesIO(), "PNG")
    release, decoded_keys = threading.Event(), []

    async def decode_for(requester):
        def convert(image):
            decoded_keys.append(requester.key_id)
            assert requester.key_id == "other" or release.wait(60)
            return image

        current_requester.set(requester)
        return await run_decoder(convert, file.getvalue())

    async def run_flood():
        loop = asyncio.get_running_loop()
        flooder, other = (Requester(name, loop.create_future()) for name in ("flooder", "other"))
        flood = asyncio.gather(*(decode_for(flooder) for _ in range(6)), return_exceptions=True)
        while not decoded_keys:
            await asyncio.sleep(0.01)
        await asyncio.wait_for(decode_for(other), 30)
        flooder.disconnected.set_result(None)
        errors = await flood
        release.set()
        return errors

    assert {type(error) for error in asyncio.run(run_flood())} == {UnavailableError}
    assert decoded_keys == ["flooder", "other"]
