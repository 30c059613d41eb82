"""The long trials of benchmarks/deployment, in short forms. A wrong result is a failing exit status."""

from pathlib import Path

import pytest

TRIALS = Path(__file__).parents[2] / "benchmarks" / "deployment"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("crashes.py fedadam 5", "5 kills"),
        ("crashes.py scaffold 6", "6 kills"),
        ("crashes.py scaffold 6 secure", "6 kills"),
        ("private_crashes.py correlated 4", "0 draws were repeated"),
        ("private_crashes.py dp-sgd 4", "0 draws were repeated"),
        ("../audit.py 400", "DP-SGD"),
        ("crowd.py 60 8", "8 rounds of 3"),
        ("standby.py 3", "3 takeovers"),
    ],
)
def test_a_trial(cli, arguments, result):
    script, *rest = arguments.split()
    assert result in cli.python(TRIALS / script, *rest).exits(0).stdout
