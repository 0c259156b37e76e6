"""Audit sampling, on two workers with SQLite and with PostgreSQL."""

from tests.support.server import wait_until


def test_a_group_is_sampled_whole_and_counts_once(driver):
    driver.update_settings(audit_rate=0.5, group_window_s=0.5)
    groups = [driver.predict_tiles(1, 3, group=f"slide {index}") for index in range(30)]
    queued = driver.list_queued([decision for group in groups for decision in group])
    queued_ids = {entry["id"] for entry in queued}
    counts = [sum(decision["id"] in queued_ids for decision in group) for group in groups]
    assert set(counts) == {0, 3}
    driver.send_labels(queued, "tumor")
    wait_until(lambda: driver.get_status()["units"] == counts.count(3))


def test_answers_and_abstentions_are_sampled_at_the_same_rate(driver):
    driver.update_settings(audit_rate=0.3)
    answered, abstained = driver.predict_tiles(1, 400), driver.predict_tiles(0, 400)
    for decisions in (answered, abstained):
        assert 70 < len(driver.list_queued(decisions, drawn_only=True)) < 170
    assert len(driver.list_queued(abstained)) == 400
