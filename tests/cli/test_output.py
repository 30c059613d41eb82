"""Results go to stdout, and progress to stderr."""

import json
import os
import re
from contextlib import suppress
from importlib import metadata

import pytest

import fedort
from tests.support.engines import ENGINES
from tests.support.federation import ENDLESS, initial_weights


def test_progress_is_plain_lines_off_a_terminal(cli, experiment_file, tmp_path):
    options = ["--set", "local.lr=.05", "--set", "data.train=pooled.npz", "--engine", ENGINES[0]]
    command = cli("simulate", experiment_file, "-o", "run", *options, cwd=tmp_path).exits(0)
    line = r"round (\d)/3  train_loss \S+  test_loss \S+  test_accuracy \S+  \S+ s"
    assert [re.fullmatch(line, text)[1] for text in command.stderr.splitlines()] == ["1", "2", "3"]
    run = fedort.Run(tmp_path / "run")
    assert re.fullmatch(
        rf"run: round 3 .* test_accuracy {run.metrics[-1]['test_accuracy']:#.4g}\n", command.stdout
    )
    assert (run.experiment["local"]["lr"], run.experiment["data"]["clients"]) == (0.05, 10)


@pytest.mark.posix("a pseudo-terminal")
def test_progress_is_a_bar_on_a_terminal(cli, experiment_file, tmp_path):
    ours, theirs = os.openpty()
    terminal = {"TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    command = cli.simulate(experiment_file, tmp_path / "run", stderr=theirs, environment=terminal)
    os.close(theirs)
    screen = b""
    with os.fdopen(ours, "rb", buffering=0) as file, suppress(OSError):  # Linux's end of a terminal's output
        while chunk := file.read(4096):
            screen += chunk
    assert "round 3" in command.exits(0).stdout
    assert re.search("3/3.*━━━.*test_accuracy", screen.decode())
    assert screen.count(b"\n") == 1
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l")  # the cursor is shown again


def test_a_run_cut_short_by_a_closed_pipe_does_not_report_success(cli, experiment_file, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = cli.simulate(experiment_file, tmp_path / "run", {"rounds": ENDLESS}, stderr=writer)
    os.close(writer)
    command.exits(141)
    assert fedort.Run(tmp_path / "run").kept_rounds == [1]


def test_prepare_and_inspect_a_bundle(cli, small_model, tmp_path):
    assert (
        "27 trainable values" in cli("prepare", small_model, "-o", tmp_path, "--freeze", "*1").exits(0).stdout
    )
    text = cli("inspect", tmp_path).exits(0).stdout
    for line in r"features +float32 +\(N, 6\)", r"target +int64 +\(N\) +0 to 2", r"w1 +\(6, 8\) +frozen":
        assert re.search(line, text), text
    facts = json.loads(cli("inspect", tmp_path, "--json").exits(0).stdout)
    assert (facts["kind"], facts["manifest"]["size"]) == ("bundle", 27)
    assert {parameter["name"] for parameter in facts["manifest"]["parameters"]} == {"w2", "b2"}


def test_inspect_a_run(cli, finished_run):
    text = cli("inspect", finished_run.folder).exits(0).stdout
    for line in "3 of 3 rounds, by fedort simulate", r"local\.lr +0\.1", "3 +3 clients .*test_accuracy":
        assert re.search(line, text), text
    facts = json.loads(cli("inspect", finished_run.folder, "--json").exits(0).stdout)
    assert (facts["kind"], facts["kept_rounds"], facts["metrics"]) == ("run", [1, 2, 3], finished_run.metrics)
    assert facts["bundle"]["manifest"]["size"] == sum(array.size for array in initial_weights().values())


def test_help_and_version(cli):
    commands = re.findall(r"^  (\w+)  ", cli("--help").exits(0).stdout, re.MULTILINE)
    assert {"client", "demo", "export", "inspect", "prepare", "server", "simulate"} <= set(commands)
    assert cli("--version").exits(0).stdout == f"fedort {metadata.version('fedort')}\n"
    assert "No such command" in cli("simulat").exits(2).stderr
