"""The benchmark harness: what it runs, measures and concludes. No test depends on anybody's speed."""

import json
import re
import shlex
import shutil
from pathlib import Path

import psutil
import pytest

import fedort
from benchmarks import million
from benchmarks.speed.__main__ import parse
from benchmarks.speed.contenders.architectures import BUILT_IN
from benchmarks.speed.contenders.plain_onnx import plain_model
from benchmarks.speed.plan import entries, order
from benchmarks.speed.results import papers_table, ratios, ratios_table, sum_up
from benchmarks.speed.turn import Turn
from benchmarks.speed.workloads import WORKLOADS, work
from fedort.config.settings import ModelSettings
from fedort.preparation.builtin import builtin_model
from tests.support.manual import PAGES

ROOT = Path(__file__).parents[1]

# In a process of its own, since a turn ends every process below the one that takes it.
TAKE_A_TURN = """
import os, pathlib, sys
from benchmarks.speed.turn import Failed, Launch, take_turn
from benchmarks.speed.usage import adopt_orphans
adopt_orphans()
try:
    turn = take_turn(Launch([[sys.executable, "-uc", sys.argv[1]]]), 2, pathlib.Path(sys.argv[2]), os.environ)
    print(len(turn.ends), turn.accuracy, turn.megabytes, turn.server_megabytes)
except Failed as failure:
    print(failure)
"""
WITH_A_LARGE_ORPHAN = """
import os, pathlib, time
if os.fork() == 0:
    if os.fork() == 0:
        os.setsid()
        time.sleep(0.1)
        held = b"x" * 200_000_000
        pathlib.Path("orphan").write_text(str(os.getpid()))
        print("round 1/2\\nanything else\\nround 2/2  test_accuracy 0.5000  0.01 s")
    else:
        os._exit(0)
time.sleep(100)
"""


def result(entry, *ends):
    return sum_up(entry, [Turn(list(turn), 1.0, 100.0, 50.0, None) for turn in ends])


def test_the_plan():
    chosen = entries(["silo", "step"], ["fedort", "pfl:threads=2,channels_last=false"], ["rounds=3"])
    assert [entry.workload for entry in chosen] == ["silo", "silo", "step-cnn", "step-lenet", "step-mlp"]
    ours, theirs = chosen[:2]
    assert (ours.job.model, ours.job.rounds, ours.job.threads) == ("lenet", 3, 1)
    assert (theirs.job.rounds, theirs.job.threads, theirs.job.channels_last) == (3, 2, False)
    assert order([ours, theirs], 2) == [ours, theirs, ours, theirs, ours]
    assert order([ours], 1) == [ours]


@pytest.mark.parametrize(
    ("workload", "only", "setting", "message"),
    [
        ("wires", "fedort", "rounds=2", "no workload is named wires"),
        ("wire", "pfl", "rounds=2", "pfl is not a contender in wire"),
        ("wire", "fedort", "round=2", "no setting is named round"),
        ("wire", "fedort", "rounds=1", "at least 2"),
        ("silo", "pfl", "compile=no", "true or false"),
    ],
)
def test_a_bad_plan(workload, only, setting, message):
    with pytest.raises(ValueError, match=message):
        entries([workload], [only], [setting])


def test_the_manual_s_arguments_make_a_plan(monkeypatch):
    commands = re.findall(r"make bench ARGS=('.*?'|\w+)", PAGES["benchmarks.md"].read_text())
    assert commands
    for arguments in commands:
        numbers = re.sub(r"=[A-Z]\b", "=2", arguments.strip("'"))  # in place of M and C
        monkeypatch.setattr("sys.argv", ["bench", *shlex.split(numbers)])
        assert parse()[1]


def test_a_ratio_is_against_the_best_rival_and_leaves_out_the_launch():
    ours, flower, pfl = entries(["silo"], ["fedort", "flower", "pfl"], [])
    results = [result(ours, (9, 11, 13), (7, 27)), result(flower, (1, 6, 11)), result(pfl, (50, 53, 56))]
    assert (results[0].seconds, results[0].launch) == (2, 8)
    [ratio] = ratios(results)
    assert (ratio.rival, ratio.value) == ("pfl", 1.5)
    assert ratios_table([ratio]).split()[-5:] == ["1.50×", "1.3×", "met", "2×", "MISSED"]


def test_the_papers_table_has_the_geometric_mean_and_the_worst():
    chosen = entries(["paper-mobilenet", "paper-char-lstm"], ["fedort", "pytorch"], [])
    results = [result(entry, (0, seconds)) for entry, seconds in zip(chosen, (1, 4, 5, 4), strict=True)]
    mean, worst = (line.split() for line in papers_table(results).splitlines()[-2:])
    assert (mean[2], mean[4]) == ("1.79×", "met") and (worst[1], worst[3]) == ("0.80×", "MISSED")


def test_a_step_is_its_share_of_an_epoch():
    [entry] = entries(["step-mlp"], ["fedort"], ["examples=40"])
    assert result(entry, (5, 7)).seconds == 0.5


@pytest.mark.parametrize("larger", ["scale-cohort", "scale-model", "scale-data"])
def test_scale_is_tenfold(larger):
    assert work(WORKLOADS[larger].job) / work(WORKLOADS["scale-base"].job) == pytest.approx(10, rel=0.01)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_others_train_fedort_s_models(name):
    ours, theirs = builtin_model(ModelSettings(name=name), 0).graph, plain_model(name).graph
    assert [node.op_type for node in theirs.node] == [node.op_type for node in ours]
    assert [t.dims for t in theirs.initializer] == [list(t.shape) for t in ours.initializers.values()]


def test_a_turn_counts_and_ends_an_orphan(cli, tmp_path):
    printed = cli.python("-c", TAKE_A_TURN, WITH_A_LARGE_ORPHAN, tmp_path, cwd=ROOT).exits(0).stdout
    rounds, accuracy, everyone, server = map(float, printed.split())
    assert (rounds, accuracy) == (2, 0.5)
    assert server < 100 < everyone
    assert not psutil.pid_exists(int((tmp_path / "orphan").read_text()))


def test_a_turn_that_fails_says_why(cli, tmp_path):
    contender = "print('round 1/2'); raise SystemExit('out of luck')"
    printed = cli.python("-c", TAKE_A_TURN, contender, tmp_path, cwd=ROOT).exits(0).stdout
    assert "in round 2" in printed
    assert "out of luck" in printed


@pytest.mark.slow
def test_fedort_and_the_bare_loop_on_the_wire(cli, tmp_path):
    sizes = ["--set=megabytes=3", "--set=clients=2", "--set=rounds=2"]
    arguments = ["wire", "--only", "bare", "fedort", *sizes, "--json", tmp_path / "figures.json"]
    assert "wire: time, bare" in cli.python("-m", "benchmarks.speed", *arguments, cwd=ROOT).exits(0).stdout
    bare, ours = json.loads((tmp_path / "figures.json").read_text())["results"]
    assert [len(turn["ends"]) for turn in bare["turns"] + ours["turns"]] == [2, 2, 2]


def test_no_peer_runs_without_isolation(cli, tmp_path):
    shutil.copy(ROOT / "benchmarks/speed/requirements.txt", tmp_path)  # as if they were installed there
    arguments = ["wire", "--only", "flower", "--peers", tmp_path]
    command = cli.python("-m", "benchmarks.speed", *arguments, cwd=ROOT, environment={"PATH": str(tmp_path)})
    assert "NOT ISOLATED" in command.exits(1).stdout
    assert command.stderr == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ("benchmarks/secure_sum.py --clients 10 --parameters 1000", "3 of 10 drop out"),
        ("benchmarks/reading.py 5000 10000", "| german.csv |"),
        pytest.param("-m benchmarks.engines --turns 1", "| cnn | 64 |", marks=pytest.mark.training),
    ],
)
def test_a_measuring_script_runs(cli, arguments, result):
    assert result in cli.python(*arguments.split(), cwd=ROOT).exits(0).stdout


@pytest.mark.slow
def test_a_million_clients_are_measured(tmp_path):
    model = fedort.Experiment.from_dict({"rounds": 1, "model": {"name": "mlp", "input_shape": [16]}})
    megabytes, _ = million.measure(fedort.prepare(model, tmp_path / "bundle"), million.MILLION, 5, 2)
    assert len(megabytes) == 2 and min(megabytes) > 0
