"""Flower runs only where loopback is the whole network, and with its telemetry off."""

import os
from pathlib import Path

import pytest

os.environ |= {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}
ROUTES = Path("/proc/net/route")
IS_ISOLATED = ROUTES.exists() and len(ROUTES.read_text().splitlines()) <= 1

# Elsewhere, test_isolated.py runs the tests that import Flower in a namespace of their own.
collect_ignore = ["test_isolated.py" if IS_ISOLATED else "in_process"]


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def flower_home(request, cache_home, tmp_path_factory, monkeypatch):
    """Keeps Flower and the bundles out of the real home folder."""
    if request.path.parent.name == "in_process" and not IS_ISOLATED:
        pytest.skip("start these with: python tests/support/isolation.py outside -m pytest …")
    monkeypatch.setenv("FLWR_HOME", str(home := tmp_path_factory.mktemp("flower")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    return home
