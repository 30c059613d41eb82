"""Runs a test's command with loopback as its only network."""

import sys

import pytest


def isolated(*arguments):
    """The arguments for `Commands.python`. Without namespaces the test is skipped, which fails it in CI."""
    if sys.platform != "linux":
        pytest.skip("linux only: network namespaces")
    from benchmarks import isolation

    if obstacle := isolation.obstacle():
        pytest.skip(f"no network namespace: {obstacle}")
    return isolation.__file__, *arguments
