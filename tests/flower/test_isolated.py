"""Runs the tests under in_process with loopback as their only network."""

from pathlib import Path

import pytest

from tests.support.commands import PATIENCE
from tests.support.isolation import isolated

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("in_process/test_*.py")), ids=lambda path: path.name)
def test_in_a_namespace(path, cli, tmp_path):
    options = "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"
    command = cli.python(*isolated("-m", "pytest", path, *options), cwd=HERE.parents[1])
    assert command.process.wait(3 * PATIENCE) == 0, command.stdout + command.stderr
