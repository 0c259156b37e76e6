"""Two replicas behind nginx, under load: propagation delay, and recovery from faults.

python -m benchmarks.operations.replicas [--rounds 20]
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import click

from benchmarks.operations.harness import TILES, format_durations, read_logged_ids
from tests.support.background_load import run_background_load
from tests.support.certified import make_certificate
from tests.support.nginx import run_nginx
from tests.support.postgres import Postgres
from tests.support.server import Server, make_auth_headers, wait_until


def _wait_for_all_replicas(
    replicas: list[Server], condition: Callable[[Server], bool], started_at: float
) -> float:
    for replica in replicas:
        wait_until(lambda replica=replica: condition(replica))
    return time.monotonic() - started_at


def _sleep_and_get_time() -> float:
    """Add jitter, so that the rounds do not synchronise with the replicas' polling."""
    time.sleep(random.uniform(0, 0.25))
    return time.monotonic()


def _measure_activation_s(replicas: list[Server], seed: int) -> float:
    admin = replicas[0].http
    certificate = make_certificate(admin.get("/readyz").json()["model"], seed=seed)
    admin.post("/v1/admin/certificates", content=certificate.to_json()).raise_for_status()
    started_at = _sleep_and_get_time()
    admin.post(f"/v1/admin/certificates/{certificate.id}/activate").raise_for_status()
    return _wait_for_all_replicas(
        replicas, lambda r: certificate.id in r.http.get("/readyz").text, started_at
    )


def _measure_revocation_s(replicas: list[Server]) -> float:
    key = replicas[0].http.post("/v1/admin/keys", json={"name": "scanner"}).json()

    def get_error_code(replica: Server) -> str:
        return replica.http.get("/v1/nothing", headers=make_auth_headers(key["key"])).json()["code"]

    _wait_for_all_replicas(replicas, lambda replica: get_error_code(replica) == "unknown_route", 0)
    started_at = _sleep_and_get_time()
    replicas[0].http.delete(f"/v1/admin/keys/{key['id']}").raise_for_status()
    return _wait_for_all_replicas(
        replicas, lambda replica: get_error_code(replica) == "key_revoked", started_at
    )


def _measure_outage_recovery_s(replicas: list[Server], postgres: Postgres) -> float:
    def is_serving(replica: Server) -> bool:
        response = replica.http.post("/v1/predict", content=TILES[0][1])
        return response.is_success and replica.http.get("/readyz").is_success

    postgres.stop()
    time.sleep(random.uniform(1, 2))
    started_at = time.monotonic()
    postgres.start()
    return _wait_for_all_replicas(replicas, is_serving, started_at)


@click.command(help=__doc__)
@click.option("--rounds", "round_count", default=20, show_default=True)
def main(round_count: int) -> None:
    with tempfile.TemporaryDirectory() as name, Postgres() as postgres:
        directory, database_url = Path(name), postgres.create_schema_url()
        with (
            Server(directory / "first", database_url=database_url) as first,
            Server(directory / "second", database_url=database_url) as second,
            run_nginx(directory, [first.url, second.url]) as url,
            run_background_load(url, first.admin_key) as load,
        ):
            replicas = [first, second]
            durations_s = [_measure_activation_s(replicas, seed) for seed in range(round_count)]
            click.echo(f"An activation reaches both: {format_durations(durations_s)}")
            durations_s = [_measure_revocation_s(replicas) for _ in range(round_count)]
            click.echo(f"A revocation reaches both: {format_durations(durations_s)}")
            click.echo(
                f"  {len(load.failures)} requests failed meanwhile, of {len(load.decisions)}"
            )

            durations_s = [
                _measure_outage_recovery_s(replicas, postgres) for _ in range(round_count // 2)
            ]
            click.echo(
                f"Both serve again, from the start of PostgreSQL: {format_durations(durations_s)}"
            )
            load.wait_for_decisions()
            codes = {failure.response.json()["code"] for failure in load.failures}
            click.echo(f"  {len(load.failures)} requests were refused meanwhile, with {codes}")

            load.failures.clear()
            second.kill()
            load.wait_for_decisions(500)
            click.echo(f"kill -9 of one replica: {len(load.failures)} requests failed")
        lost_ids = {decision["id"] for decision in load.decisions} - set(read_logged_ids(first))
        click.echo(f"{len(load.decisions)} decisions, {len(lost_ids)} of them not in the log")


if __name__ == "__main__":
    main()
