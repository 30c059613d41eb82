"""A pytest plugin: the markers `posix` and `linux`, for tests that need what only those systems have."""

import sys

import pytest

IS_WINDOWS = sys.platform == "win32"
NO_FILE = "" if IS_WINDOWS else "No such file"  # Windows' own words depend on the call and on the language
_IS_HERE = {"posix": not IS_WINDOWS, "linux": sys.platform == "linux"}


def pytest_configure(config):
    config.addinivalue_line("markers", "posix(what): needs something of Linux or macOS that Windows lacks")
    config.addinivalue_line("markers", "linux(what): needs something that only Linux has")


def pytest_runtest_setup(item):
    for name, is_here in _IS_HERE.items():
        if (marker := item.get_closest_marker(name)) and not is_here:
            pytest.skip(f"{name} only: {marker.args[0]}")
