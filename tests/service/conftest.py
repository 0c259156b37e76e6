from contextlib import closing, contextmanager

import pytest

from demur_service.settings import Settings
from demur_service.storage.database import Database
from tests.support.certified import make_certified_model
from tests.support.postgres import Postgres, find_postgres_bin_directory
from tests.support.server import Server

BACKENDS = ["sqlite", "postgresql"]

# For a test of the shared server whose subject does not depend on the database.
sqlite_only = pytest.mark.parametrize("server", ["sqlite"], indirect=True)


@pytest.fixture(scope="session")
def postgres():
    if find_postgres_bin_directory() is None:
        pytest.skip("PostgreSQL is not installed")
    with Postgres() as instance:
        yield instance


def create_database_url(request):
    is_postgresql = request.param == "postgresql"
    return request.getfixturevalue("postgres").create_schema_url() if is_postgresql else None


@pytest.fixture(params=BACKENDS)
def settings(request, tmp_path):
    return Settings(home=tmp_path / "home", database_url=create_database_url(request))


@pytest.fixture
def database(settings):
    with closing(Database.open(settings)) as database:
        yield database


@pytest.fixture(scope="session")
def certified(tmp_path_factory):
    return make_certified_model(tmp_path_factory.mktemp("certified"))


@contextmanager
def run_shared_server(tmp_path_factory, certified, database_url=None):
    """Run a server with two workers, and fail if it logs a traceback."""
    directory = tmp_path_factory.mktemp("server")
    with Server(directory, workers=2, database_url=database_url, **certified.settings) as instance:
        yield instance
    assert not instance.output.partition("Traceback")[2]


# One fixture per backend: pytest caches a single value of a parametrised fixture, and would restart
# the server whenever the backend changes, twice in each file.
@pytest.fixture(scope="session")
def sqlite_server(tmp_path_factory, certified):
    with run_shared_server(tmp_path_factory, certified) as instance:
        yield instance


@pytest.fixture(scope="session")
def postgresql_server(tmp_path_factory, certified, postgres):
    with run_shared_server(tmp_path_factory, certified, postgres.create_schema_url()) as instance:
        yield instance


@pytest.fixture(params=BACKENDS)
def server(request):
    """A shared server with two workers. Each test must leave its first certificate active."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def http(server):
    return server.http


@pytest.fixture
def new_key(http):
    def create_key(**options):
        return (
            http.post("/v1/admin/keys", json={"name": "test", **options}).raise_for_status().json()
        )

    return create_key
