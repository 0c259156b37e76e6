import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Isolate the suite from the user's own state and service.
for name in [name for name in os.environ if name.startswith("DEMUR_")]:
    del os.environ[name]
# Otherwise each subprocess compiles demur again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Test processes run in parallel, so the idle threads of torch and BLAS would spin on busy cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_modifyitems(items):
    """Run the short files of the two libraries last, so that parallel workers end together."""
    items.sort(key=lambda item: item.nodeid.startswith(("tests/calibration/", "tests/scoring/")))


@pytest.fixture(autouse=True)
def _isolated_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DEMUR_HOME", str(tmp_path_factory.mktemp("home")))
