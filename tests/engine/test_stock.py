"""Beside a second Python that has only stock onnxruntime."""

import json
from pathlib import Path

import pytest

import fedort
from tests.support.cases import CASES, assert_as_expected, bundle_of, train_case
from tests.support.federation import assert_same_weights
from tests.support.isolation import isolated

pytestmark = pytest.mark.training

ROOT = Path(__file__).parents[2]
# Trains the bundles that were prepared here, and prepares some of its own.
THERE = """
import sys, pathlib, tests.support.cases as cases
folder, models = pathlib.Path(sys.argv[1]), list(map(pathlib.Path, sys.argv[2:]))
for case in models:
    cases.train_case(case, cases.bundle_of(case), folder / f"{case.name}.onnx")
for case in models[::8]:
    cases.bundle_of(case, folder)
"""


@pytest.fixture
def stock(stock_python):
    return {"interpreter": stock_python}


def test_it_has_python_3_13_and_no_training_wheel(cli, stock):
    script = (
        "import sys, json, fedort.engine.wheels as wheels; from fedort import *\n"
        "print(json.dumps([sys.version_info >= (3, 13), *wheels.installed()]))"
    )
    assert json.loads(cli.python("-c", script, **stock).exits(0).stdout) == [True, "onnxruntime"]


@pytest.mark.parametrize("local", [{"local.momentum": 0.9}, {"local.optimizer": "adamw", "local.lr": 0.01}])
def test_its_client_does_what_one_with_the_training_engine_does(experiment_file, cli, stock, local, tmp_path):
    def federate(name, engine, **interpreter):
        server, address = cli.server(experiment_file, tmp_path / name, {"round.clients": 2} | local)
        first = cli.client(address, tmp_path / "clients/ada.npz", "--engine", "training")
        second = cli.client(address, tmp_path / "clients/cyd.npz", "--engine", engine, **interpreter)
        for command in first, second, server:
            command.exits(0)
        return fedort.Run(tmp_path / name).weights()

    assert_same_weights(federate("mixed", "auto", **stock), federate("alike", "training"), 1e-5)


def test_ort_s_telemetry_is_off(cli, stock, monkeypatch):
    """Once it has started, it leaves a file among the temporary ones."""
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    cli.python(*isolated("-m", "fedort", "doctor"), **stock).exits(0)
    assert not list(cli.scratch.iterdir())


def test_it_says_that_it_has_no_training_engine(cli, stock, experiment_file, tmp_path):
    command = cli("simulate", experiment_file, "-o", tmp_path / "out", "--engine", "training", **stock)
    command.fails("none for Python 3.1", "portable")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_a_bundle_from_either_wheel_trains_on_the_other(part, cli, stock, tmp_path):
    """The self-check ran on one ORT, and the other has other kernels and another graph optimizer."""
    for case in (cases := CASES[part::3]):
        bundle_of(case)
    cli.python("-c", THERE, tmp_path, *cases, cwd=ROOT, **stock).exits(0)
    for case in cases:
        assert_as_expected(case, tmp_path / f"{case.name}.onnx")
    for case in cases[::8]:
        assert_as_expected(
            case, train_case(case, tmp_path / case.name, tmp_path / "here.onnx", engine="training")
        )
