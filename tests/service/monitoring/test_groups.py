"""Groups, pauses and inherited suspensions, on two workers with SQLite and with PostgreSQL."""

import time
from datetime import datetime

import httpx
import pytest

from tests.support.audit_streams import FNR_BOUND, PPV_BOUND, make_policy
from tests.support.models import make_tile_png
from tests.support.review import create_key
from tests.support.server import make_auth_headers, wait_until

WINDOW_S = 0.3


def get_pause_reasons(driver):
    return [pause["reason"] for pause in driver.get_status()["pauses"]]


def post_action(driver, action, note, certificate=None, policy="default"):
    path = f"/v1/admin/guarantees/{(certificate or driver.certificate).id}/{policy}/{action}"
    return driver.http.post(path, json={"note": note})


def send_missed_groups(driver, group_count, size=1, prefix="missed"):
    for index in range(group_count):
        driver.send_labels(driver.predict_tiles(-1, size, group=f"{prefix} {index}"), "tumor")


def change_policy(driver, **changes):
    return driver.certificate.policies["default"].model_copy(update=changes)


def test_expired_groups_of_one_suspend_every_worker_after_five_misses(driver):
    driver.update_settings(group_window_s=WINDOW_S)
    send_missed_groups(driver, 5)
    driver.wait_until_suspended()
    assert (driver.get_status()["units"], driver.get_status()["monitoring"]) == (5, "running")

    def get_statuses():
        # New connections, which the supervisor distributes over both workers.
        options = {"content": make_tile_png(1), "headers": driver.http.headers, "trust_env": False}
        responses = [httpx.post(f"{driver.server.url}/v1/predict", **options) for _ in range(6)]
        return {response.json()["guarantee"]["status"] for response in responses}

    wait_until(lambda: get_statuses() == {"suspended"})
    post_action(driver, "resume", "The scanner was repaired.").raise_for_status()
    assert get_statuses() == {"active"}
    assert [(event["action"], event["note"]) for event in driver.get_status()["history"]] == [
        ("resumed", "The scanner was repaired."),
        ("suspended", "The audited images contradict fnr<=0.05."),
    ]


def test_oversized_unsampled_group_pauses_for_one_window_and_names_its_key(driver):
    key = create_key(driver.http, "client")
    driver.update_settings(audit_rate=0, largest_group=4, group_window_s=60)
    driver.predict_tiles(1, 3, group="slide")
    assert get_pause_reasons(driver) == []
    driver.predict_tiles(1, 2, make_auth_headers(key["key"]), group="slide")
    status = driver.get_status()
    [pause] = status["pauses"]
    assert (pause["reason"], pause["key"]) == ("group_too_large", key["id"])
    assert (status["max_group_size"], status["max_group_key"]) == (5, key["id"])
    remaining_s = datetime.fromisoformat(pause["until"]).timestamp() - time.time()
    assert remaining_s == pytest.approx(60, abs=30)
    labels = f'certificate="{driver.certificate.id}",deployment="default",policy="default"'
    gauge = f"demur_monitor_paused{{{labels}}} 1"
    wait_until(lambda: gauge in driver.http.get("/metrics").text)
    driver.update_settings(audit_rate=1, group_window_s=WINDOW_S, largest_group=5)
    driver.send_labels(driver.predict_tiles(-1, 12), "tumor")
    status = driver.get_status()
    assert (status["status"], status["monitoring"]) == ("active", "paused")
    assert status["largest_group"] == 4

    status = post_action(driver, "resume", "The maximum is now 5.").json()
    assert (status["monitoring"], status["largest_group"]) == ("running", 5)
    send_missed_groups(driver, 7, size=5)
    driver.wait_until_suspended()


def test_monitor_suspends_without_an_admin_after_an_oversized_group(driver):
    driver.update_settings(audit_rate=0, largest_group=1, group_window_s=WINDOW_S)
    driver.predict_tiles(1, 2, group="slide")
    wait_until(lambda: driver.get_status()["monitoring"] == "running")
    driver.update_settings(audit_rate=1)
    driver.send_labels(driver.predict_tiles(-1), "tumor")
    assert (driver.get_status()["largest_group"], driver.get_status()["size_limit"]) == (1, 2)
    driver.send_labels(driver.predict_tiles(-1, 10), "tumor")
    driver.wait_until_suspended()


def test_monitor_waits_for_an_earlier_open_group_that_is_not_sampled(driver):
    driver.update_settings(audit_rate=0)
    driver.predict_tiles(1, group="open")
    driver.update_settings(audit_rate=1)
    driver.send_labels(driver.predict_tiles(-1, 5), "tumor")
    status = driver.get_status()
    assert (status["status"], status["units"], status["waiting_cases"]) == ("active", 0, 5)
    assert status["group_open_until"]


@pytest.mark.parametrize("audit_rate", [0, 1])
def test_retried_images_do_not_enlarge_a_group(driver, audit_rate):
    driver.update_settings(audit_rate=audit_rate)
    for seeds in ([0, 1, 0], [2, 3], [0, 1], [2, 3]):
        files = [("file", make_tile_png(1, seed)) for seed in seeds]
        driver.http.post("/v1/predict/batch", files=files, data={"group": "slide"})
        assert driver.get_status()["max_group_size"] in (2, 4)
    assert driver.get_status()["max_group_size"] == 4


def test_late_image_of_a_group_from_before_a_resume_pauses_the_new_run(driver):
    driver.update_settings(group_window_s=WINDOW_S)
    driver.predict_tiles(1, group="patient")
    driver.update_settings(group_window_s=3600)
    time.sleep(WINDOW_S)
    driver.predict_tiles(1, group="patient")
    assert get_pause_reasons(driver) == ["late_images"]
    assert post_action(driver, "resume", "The window is longer.").json()["pauses"] == []
    driver.predict_tiles(1, group="patient")
    assert get_pause_reasons(driver) == ["late_images"]


def test_label_that_replaces_unknown_is_not_used_at_a_stated_prevalence(driver):
    bounds = make_policy(FNR_BOUND | PPV_BOUND).bounds
    driver.deploy_certificate(policies={"default": change_policy(driver, bounds=bounds)})
    negative, positive = driver.predict_tiles(-1), driver.predict_tiles(1)
    driver.send_labels(negative, "non-tumor")
    driver.send_labels(positive, "unknown")
    assert driver.get_status()["unknown_cases"] == 1
    driver.send_labels(positive, "tumor")
    status = driver.get_status()
    assert (status["unknown_cases"], [each["trials"] for each in status["targets"]]) == (
        0,
        [1, 0, 0],
    )


def test_a_new_audit_rate_does_not_truncate_a_group(driver):
    first = driver.predict_tiles(1, group="sampled")
    driver.update_settings(audit_rate=0)
    second = driver.predict_tiles(1, group="sampled") + driver.predict_tiles(1, group="other")
    driver.update_settings(audit_rate=1)
    third = driver.predict_tiles(1, group="other")
    queued = driver.list_queued(first + second + third, drawn_only=True)
    assert [case["id"] for case in queued] == [first[0]["id"], second[0]["id"]]


def test_a_late_image_pauses_for_one_window_and_discards_the_evidence(driver):
    driver.update_settings(group_window_s=WINDOW_S)
    send_missed_groups(driver, 4)
    wait_until(lambda: driver.get_status()["units"] == 4)
    assert driver.get_status()["evidence"] > 10
    late = driver.predict_tiles(1, group="missed 0")
    assert driver.get_status()["evidence"] < 1
    assert driver.list_queued(late) == []
    wait_until(lambda: driver.get_status()["monitoring"] == "running")
    driver.send_labels(driver.predict_tiles(-1, 3), "tumor")
    assert driver.get_status()["evidence"] > 1

    driver.update_settings(group_window_s=3600)
    driver.predict_tiles(1, group="missed 1")
    [pause] = driver.get_status()["pauses"]
    assert pause["reason"] == "late_images"
    remaining_s = datetime.fromisoformat(pause["until"]).timestamp() - time.time()
    assert remaining_s == pytest.approx(3600, abs=60)


def test_ungrouped_images_pause_bounds_on_patients(driver):
    driver.deploy_certificate(
        policies={"default": change_policy(driver, unit="patient")}, unit="patient"
    )
    driver.update_settings(audit_rate=0)
    driver.predict_tiles(1, group="patient")
    assert get_pause_reasons(driver) == []
    driver.predict_tiles(1)
    assert get_pause_reasons(driver) == ["ungrouped_images"]


def test_a_corrected_label_does_not_restore_evidence_from_before_the_first_group(driver):
    driver.update_settings(group_window_s=WINDOW_S)
    missed, negative = driver.predict_tiles(-1, 4), driver.predict_tiles(-1)
    driver.send_labels(missed, "tumor")
    driver.send_labels(negative, "non-tumor")
    assert driver.get_status()["units"] == 5
    driver.send_labels(driver.predict_tiles(1, 2, group="slide"), "tumor")
    time.sleep(WINDOW_S)
    driver.send_labels(negative, "tumor")
    status = driver.get_status()
    assert (status["status"], status["units"]) == ("active", 6)
    assert status["evidence"] < 1


def test_a_recalibration_inherits_the_suspension_until_it_is_resumed(driver):
    original = driver.certificate
    post_action(driver, "suspend", "A new stain.").raise_for_status()
    policies = {"renamed": original.policies["default"], "other": original.policies["everything"]}
    driver.deploy_certificate(
        policies=policies, data=original.data, population="another text", seed=1
    )
    assert driver.predict_tiles(1, policy="renamed")[0]["reason"] == "guarantee_suspended"
    assert driver.predict_tiles(1, policy="other")[0]["decision"] == "tumor"
    suspension = driver.get_status()["suspension"]
    assert suspension["inherited_from"] == {"certificate": original.id, "policy": "default"}

    post_action(driver, "resume", "The stain is gone.", policy="renamed").raise_for_status()
    assert driver.predict_tiles(1, policy="renamed")[0]["decision"] == "tumor"
    post_action(driver, "resume", "Here too.", original).raise_for_status()
    post_action(driver, "suspend", "It is back.", original).raise_for_status()
    assert driver.get_status()["suspension"]["cause"] == "It is back."
    post_action(driver, "resume", "Gone again.", original).raise_for_status()
    assert driver.predict_tiles(1, policy="renamed")[0]["decision"] == "tumor"
