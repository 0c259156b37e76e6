"""Monitor runs and labels that revision 0001 stored, on SQLite and on PostgreSQL."""

import json
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config

from demur_service.monitoring.status import get_guarantee_status
from demur_service.storage import schema
from demur_service.storage.database import Database
from tests.support.certified import make_certificate

AT = "2026-01-01T00:00:00.000000+00:00"
CERTIFICATE = make_certificate("model")
CLIENT_LABEL = (
    '{"decision":"d","sequence":1,"label":"tumor","truth":1,"subgroups":{},"by_client":true}'
)


def make_state(largest_group):
    e_process = {"stakes": [1.0] * 8, "wealth": [7.0] * 8, "started": 0.5}
    pools = [{"observations": 0, "failures": 0.0, "trials": 0.0}] * 2
    claim = {"wager": e_process, "seen": pools[0], "pools": pools}
    counts = {"units": 1, "ungrouped_cases": 0, "unknown_cases": 0}
    parameters = {"level": 0.01, "largest_group": largest_group}
    return json.dumps(parameters | counts | {"claims": {"fnr<=0.05": claim}})


def write_revision_0001(connection, group_size):
    """A run with a maximum group size of 3, which has observed one group that a client labelled."""

    def insert(table, **row):
        connection.execute(sa.table(table, *map(sa.column, row)).insert(), row)

    alembic = config.Config(attributes={"connection": connection})
    alembic.set_main_option("script_location", str(Path(schema.__file__).with_name("migrations")))
    command.upgrade(alembic, "0001")
    insert("certificates", id=CERTIFICATE.id, created_at=AT, document=CERTIFICATE.to_json())
    run = {"certificate": CERTIFICATE.id, "policy": "default"}
    states = {"first_state": make_state(3), "state": make_state(max(3, group_size))}
    insert("guarantees", **run, **states, version=1, started_after=0, position=1)
    for sequence in range(1, group_size + 1):
        record = {"sequence": sequence, "id": str(sequence), "at": AT}
        insert("audit", **record, kind="decision", actor="scanner", body="{}", hash="")
        unit = {"image": str(sequence), "unit": "group", "unit_start": 1, "unit_end": AT}
        insert("reviews", **record, **run, **unit, reference="null", finding=CLIENT_LABEL)


@pytest.mark.parametrize(
    ("group_size", "pauses", "evidence"),
    [(1, [], 7.5), (3, [], 7.5), (4, ["group_too_large"], 0.5)],
)
def test_a_run_keeps_its_valid_evidence_and_its_group_sizes(settings, group_size, pauses, evidence):
    settings.home.mkdir()
    url = sa.make_url(settings.database_url or f"sqlite:///{settings.home}/demur.db")
    if settings.database_url:
        url = url.set(drivername="postgresql+psycopg")
    with closing(Database(url)) as database:
        with database.transaction() as connection:
            write_revision_0001(connection, group_size)
        database.migrate()
        with database.read() as connection:
            status = get_guarantee_status(connection, "default", CERTIFICATE, "default")
            label_sources = set(connection.scalars(sa.select(schema.reviews.c.labelled_by)))
    assert (status.evidence, status.units) == (evidence, 1)
    assert (status.max_group_size, status.largest_group) == (group_size, 3)
    assert [pause.reason for pause in status.pauses] == pauses
    assert label_sources == {"scanner"}
