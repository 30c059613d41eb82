"""Beside a second Python that has only stock onnxruntime."""

import json
from pathlib import Path

import pytest

import fedort
from tests.support.cases import CASES, assert_as_expected, bundle_of
from tests.support.federation import assert_same_weights
from tests.support.isolation import isolated

TRAIN = """
import sys, pathlib, tests.support.cases as cases
for case in map(pathlib.Path, sys.argv[2:]):
    folder = pathlib.Path(sys.argv[1], case.name)
    cases.train_case(case, folder / "bundle", folder / f"{case.name}.onnx")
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


def test_it_says_where_to_prepare(cli, stock, small_model, experiment_file, tmp_path):
    where = "Run fedort prepare with Python 3.11 or 3.12"
    cli("prepare", small_model, "-o", tmp_path / "out", **stock).fails("none for Python 3.1", where)
    cli.simulate(experiment_file, tmp_path / "out", {"model.path": str(small_model)}, **stock).fails(where)
    cli("simulate", experiment_file, "-o", tmp_path / "out", "--engine", "training", **stock).fails(
        "portable"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("start", range(0, len(CASES), 15))
def test_real_models_train_there_as_in_their_own_frameworks(start, cli, stock, tmp_path):
    """The self-check ran on ORT 1.19, and a later one has other kernels and another graph optimizer."""
    for case in (cases := CASES[start : start + 15]):
        bundle_of(case, tmp_path / case.name)
    cli.python("-c", TRAIN, tmp_path, *cases, cwd=Path(__file__).parents[2], **stock).exits(0)
    for case in cases:
        assert_as_expected(case, tmp_path / case.name / f"{case.name}.onnx")
