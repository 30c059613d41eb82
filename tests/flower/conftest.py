"""Flower runs only where loopback is the whole network, and with its telemetry off."""

import os
import sys

import pytest

if sys.platform == "linux":
    from benchmarks.isolation import TELEMETRY_OFF, is_isolated

    os.environ |= TELEMETRY_OFF

# Elsewhere, test_isolated.py runs the tests that import Flower in a namespace of their own.
collect_ignore = ["test_isolated.py" if sys.platform == "linux" and is_isolated() else "in_process"]


@pytest.fixture(scope="session")
def cache_home(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def flower_home(request, cache_home, tmp_path_factory, monkeypatch):
    """Keeps Flower and the bundles out of the real home folder."""
    if request.path.parent.name == "in_process" and not is_isolated():
        pytest.fail("start these with: python benchmarks/isolation.py -m pytest …")
    monkeypatch.setenv("FLWR_HOME", str(home := tmp_path_factory.mktemp("flower")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
    return home
