"""Which drifted keys a deployment lists, and so which raise its alert."""

from datetime import UTC, datetime

from demur_calibration.drift_reference import DriftReference
from demur_calibration.monitoring.drift_test import Observation
from demur_core.score import UNFAMILIAR, Score
from demur_service.schemas.api_keys import ApiKeyCreate
from demur_service.storage import drift_states
from demur_service.storage.api_keys import bind_key, create_key
from demur_service.storage.drift_states import StreamKey, StreamUpdater
from demur_service.storage.schema import format_timestamp, keys

REFERENCE = DriftReference(thresholds=[{"distance": 1, "max_tail_fraction": 0.15}])
CERTIFICATE_ID = "c" * 64


def test_key_that_can_no_longer_send_to_a_deployment_is_not_listed_as_drifted(database):
    names = ["unbound", "bound here", "bound elsewhere", "expired", "expires later"]
    key_ids = {name: create_key(database, ApiKeyCreate(name=name), "test").id for name in names}
    outliers = [Observation(Score.from_rejection(UNFAMILIAR, 2))] * 50
    with database.transaction() as connection:
        streams = StreamUpdater(connection)
        for key_id in key_ids.values():
            stream = StreamKey("default", key_id, CERTIFICATE_ID)
            assert streams.observe(stream, REFERENCE, outliers).is_drifted
        streams.store()

    bind_key(database, key_ids["bound here"], "default", "test")
    bind_key(database, key_ids["bound elsewhere"], "north", "test")
    with database.write() as connection:
        for name, year in ("expired", 2001), ("expires later", 8000):
            expires_at = format_timestamp(datetime(year, 1, 1, tzinfo=UTC))
            statement = keys.update().where(keys.c.id == key_ids[name])
            connection.execute(statement.values(expires_at=expires_at))

    expected_names = {"unbound", "bound here", "expires later"}
    with database.read() as connection:
        listed = drift_states.list_streams(connection, "default", CERTIFICATE_ID)
        drifted_ids = drift_states.list_drifted_key_ids(connection, "default", CERTIFICATE_ID)
    assert {stream.key_name for stream in listed} == expected_names
    assert set(drifted_ids) == {key_ids[name] for name in expected_names}
