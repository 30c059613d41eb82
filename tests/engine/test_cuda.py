"""What can be told of the CUDA path without a GPU."""

import platform
import sys

import pytest

from fedort.data.loading import load
from fedort.engine import cuda, cuda_probe, wheels
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.store.bundle import Bundle
from tests.support import federation


@pytest.mark.parametrize("lanes", [1, 3])
def test_weights_that_are_placed_once_as_on_a_gpu_score_the_same(small_bundle, lanes):
    bundle = Bundle.open(small_bundle)
    data = load(federation.examples(2000, seed=0), bundle.signature)
    evaluator = Evaluator(bundle, Compute(), lanes)
    expected = evaluator.score(bundle.initial_weights(), data)
    evaluator._places_weights = True
    assert evaluator.score(bundle.initial_weights(), data) == expected


def test_the_trial_passes_where_the_arithmetic_is_right():
    cuda_probe.probe(None)


def test_a_trial_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(cuda, "PATIENCE", 0.001)
    assert "did not end within 0.001 s" in cuda.provider_obstacle(0)


@pytest.mark.parametrize(
    ("system", "machine", "exists"),
    [("linux", "x86_64", True), ("linux", "aarch64", False), ("darwin", "x86_64", False)],
)
def test_no_command_installs_a_wheel_that_does_not_exist(system, machine, exists, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        patch.setattr(wheels, "installed", lambda: {wheels.STOCK_CPU: "1.22", wheels.STOCK_CUDA: "1.22"})
        advice = wheels.how_to_get_cuda(has_training=False), wheels.mend()
    assert ["install 'onnxruntime-gpu" in words for words in advice] == [exists] * 2
    assert ("uninstall" in advice[0]) == exists
