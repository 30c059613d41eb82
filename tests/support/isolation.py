"""Runs a test's command with loopback as its only network."""

import pytest

from benchmarks import isolation


def isolated(*arguments):
    """The arguments for `Commands.python`. Without namespaces the test is skipped, which fails it in CI."""
    if obstacle := isolation.obstacle():
        pytest.skip(f"no network namespace: {obstacle}")
    return isolation.__file__, *arguments
