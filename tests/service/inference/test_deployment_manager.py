import asyncio
import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
from prometheus_client import Gauge

from demur_core.errors import ConflictError, ModelError, NotFoundError, UnavailableError
from demur_scoring.scorer import Scorer
from demur_service.auth import ApiKeyAuthenticator
from demur_service.inference import deployment_manager
from demur_service.schemas.deployments import MAX_DEPLOYMENTS
from demur_service.shared_state import SharedWorkerState
from demur_service.storage.model_registry import Registry
from tests.support.certified import make_certificate, make_certified_model
from tests.support.models import make_tile_png
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return make_certified_model(tmp_path_factory.mktemp("second"), seed=1)


@pytest.fixture
def registry(database, settings):
    return Registry(database, settings.home)


def deploy(registry, name, model, **fields):
    certificate = make_certificate(model.fingerprint, population=name, **fields)
    registry.add_model(model, "test")
    registry.add_certificate(certificate, "test")
    registry.deployments.activate(model.fingerprint, certificate.id, "test", name)


def create_manager(settings, database, load_scorer):
    gauge = Gauge("unready", "", ["deployment"], registry=None)
    return deployment_manager.DeploymentManager(
        settings,
        database,
        ApiKeyAuthenticator(database, None),
        SimpleNamespace(deployment_unready_workers=gauge),
        SharedWorkerState(1),
        0,
        load_scorer,
    )


def test_a_model_is_loaded_once_and_freed_with_its_last_deployment(
    settings, database, registry, certified, second
):
    loaded = []

    def load_scorer(model):
        loaded.append(weakref.ref(scorer := Scorer(model, "cpu")))
        return scorer

    manager = create_manager(settings, database, load_scorer)
    for name, model in (("default", certified.model), ("a", second.model), ("b", second.model)):
        deploy(registry, name, model)
        asyncio.run(manager.refresh_deployments())
    assert len(loaded) == 2
    assert manager.get_deployment("b").certificate.population == "b"
    for name, is_loaded in (("a", True), ("b", False)):
        registry.deployments.retire(name, "test")
        asyncio.run(manager.refresh_deployments())
        gc.collect()
        assert (loaded[1]() is not None) == is_loaded
        with pytest.raises(NotFoundError):
            manager.get_deployment(name)


@pytest.mark.parametrize(("error", "is_retried"), [(ModelError, False), (MemoryError, True)])
def test_a_model_that_fails_to_load_stops_only_its_deployment(
    settings, database, registry, certified, second, monkeypatch, error, is_retried
):
    errors = [error("it failed")]

    def load_scorer(model):
        if model.fingerprint == second.model.fingerprint and errors:
            raise errors.pop()
        return Scorer(model, "cpu")

    monkeypatch.setattr(deployment_manager, "_RETRY_INTERVAL_S", 0)
    manager = create_manager(settings, database, load_scorer)
    for name, model in (("default", certified.model), ("a", second.model), ("b", certified.model)):
        deploy(registry, name, model)
    asyncio.run(manager.refresh_deployments())
    assert (manager.ready_names, manager.not_ready_names) == (["b", "default"], ["a"])
    with pytest.raises(UnavailableError):
        manager.get_deployment("a")
    asyncio.run(manager.refresh_deployments())
    assert ("a" in manager.ready_names) == is_retried


def test_a_slow_model_delays_no_other_change(settings, database, registry, certified, second):
    loaded, is_loading, may_finish = [], threading.Event(), threading.Event()

    def load_scorer(model):
        loaded.append(model.fingerprint)
        if model.fingerprint == second.model.fingerprint:
            is_loading.set()
            assert may_finish.wait(60)
        return Scorer(model, "cpu")

    manager = create_manager(settings, database, load_scorer)
    for name in ("default", "a"):
        deploy(registry, name, certified.model)
    asyncio.run(manager.refresh_deployments())
    deploy(registry, "slow", second.model)
    refresh = threading.Thread(target=asyncio.run, args=(manager.refresh_deployments(),))
    refresh.start()
    assert is_loading.wait(60)
    registry.deployments.retire("a", "test")
    wait_until(lambda: manager.ready_names == ["default"], timeout_s=30)
    with pytest.raises(UnavailableError, match="is loading"):
        manager.get_deployment("slow")
    may_finish.set()
    refresh.join()
    assert (manager.ready_names, len(loaded)) == (["default", "slow"], 2)


def test_the_number_of_deployments_is_bounded(registry, certified):
    def activate(name):
        registry.deployments.activate(certified.model.fingerprint, None, "test", name)

    registry.add_model(certified.model, "test")
    for index in range(MAX_DEPLOYMENTS):
        activate(str(index))
    with pytest.raises(ConflictError, match="at most 64"):
        activate("new")
    activate("0")
    registry.deployments.retire("0", "test")
    activate("new")


def test_the_service_starts_when_only_default_cannot_be_loaded(
    settings, registry, certified, second, tmp_path
):
    deploy(registry, "north", certified.model)
    deploy(registry, "default", second.model, labels=("other", "labels"))
    with Server(tmp_path) as server:
        readiness = server.http.get("/readyz").json()
        assert readiness["deployment"] == "north"
        assert readiness["not_ready_deployments"] == ["default"]
        assert "labels" in server.http.get("/readyz?deployment=default").json()["detail"]
        tile = make_tile_png(1)
        assert server.http.post("/v1/predict", content=tile).status_code == 503
        decision = server.http.post("/v1/predict?deployment=north", content=tile).json()
        assert decision["decision"] == "tumor"
        metrics = server.http.get("/metrics").text
        assert 'demur_deployment_unready_workers{deployment="default"} 1' in metrics
