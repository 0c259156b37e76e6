from contextlib import closing

import pytest

from demur_core.errors import DemurError
from demur_service.server.startup_model import (
    activate_startup_deployment,
    resolve_startup_deployment,
)
from demur_service.settings import Settings
from demur_service.storage.database import Database
from demur_service.storage.model_registry import Registry
from tests.support.certified import make_certificate, make_certified_model


@pytest.fixture
def registry(tmp_path):
    with closing(Database.open(Settings(home=tmp_path))) as database:
        yield Registry(database, tmp_path)


def start_up(registry, **options):
    activate_startup_deployment(resolve_startup_deployment(Settings(**options), registry), registry)
    return registry.deployments.get_current().certificate


def test_restart_keeps_admin_activation(registry, certified, tmp_path):
    assert start_up(registry, **certified.settings) == certified.certificate.id
    stricter = make_certificate(certified.model.fingerprint, threshold=0.99)
    registry.add_certificate(stricter, "admin")
    registry.deployments.activate(stricter.model, stricter.id, "admin")
    assert start_up(registry, **certified.settings) == stricter.id
    assert start_up(registry, model=certified.model.directory) == stricter.id
    assert start_up(registry) == stricter.id
    other_model = make_certified_model(tmp_path / "new", seed=1)
    assert start_up(registry, **other_model.settings) == other_model.certificate.id
    assert start_up(registry, certificate=certified.certificate_path) == certified.certificate.id


def test_model_without_certificate_starts_uncertified(registry, certified):
    assert start_up(registry, model=certified.model.directory) is None


def test_demonstration_certificate_needs_loopback_or_demo_option(registry, tmp_path):
    demonstration = make_certified_model(tmp_path / "demonstration", demonstration=True)
    assert start_up(registry, host="::1", **demonstration.settings) == demonstration.certificate.id
    for options in (demonstration.settings, {}):
        with pytest.raises(DemurError, match="--demo"):
            start_up(registry, host="0.0.0.0", **options)
        assert (
            start_up(registry, host="0.0.0.0", demo=True, **options) == demonstration.certificate.id
        )
