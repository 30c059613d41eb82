"""Runs the tests under in_process with loopback as their only network."""

from pathlib import Path

import pytest

from tests.support.commands import PATIENCE
from tests.support.isolation import isolated

HERE = Path(__file__).parent
STRATEGIES = HERE / "in_process" / "test_strategies.py"
# Each session must import Flower, so there are only two, of about equal length.
SESSIONS = {"strategies": [STRATEGIES], "the rest": [HERE / "in_process", "--ignore", STRATEGIES]}


@pytest.mark.slow
@pytest.mark.parametrize("selection", SESSIONS.values(), ids=SESSIONS)
def test_in_a_namespace(selection, cli, tmp_path):
    options = "-q", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"
    command = cli.python(*isolated("-m", "pytest", *selection, *options), cwd=HERE.parents[1])
    assert command.process.wait(3 * PATIENCE) == 0, command.stdout + command.stderr
