"""The log of a server or a client."""

import logging
import re

from fedort.cli.terminal import Repeats


def test_a_repeated_warning_is_counted_and_comes_at_doubling_intervals():
    repeats, shown = Repeats(), []
    for second in range(0, 500, 5):
        for level, text in (logging.WARNING, "round %d: ada missed the deadline"), (logging.INFO, "round %d"):
            record = logging.makeLogRecord(
                {"levelno": level, "msg": text, "args": (second,), "created": second}
            )
            if repeats.filter(record):
                shown.append(record.getMessage())
    assert [line for line in shown if "ada" in line] == [
        "round 0: ada missed the deadline",
        "round 60: ada missed the deadline (12 times in 60 s)",
        "round 180: ada missed the deadline (24 times in 2 min)",
        "round 420: ada missed the deadline (48 times in 4 min)",
    ]
    assert len(shown) == 4 + 100


def test_each_line_of_a_server_and_of_a_client_has_its_time(cli, experiment_file, tmp_path):
    server, address = cli.server(experiment_file, tmp_path / "run", {"round.clients": 1})
    for command in cli.client(address, tmp_path / "clients/ada.npz"), server:
        lines = command.exits(0).stderr.splitlines()
        assert len(lines) > 3 and all(
            re.match(r"\d{4}-\d\d-\d\dT[\d:]{8}[-+][\d:]{5} \w", line) for line in lines
        )
