"""Which GPU is taken, and what is said when none can be."""

import platform
import sys

import pytest

import fedort
from fedort.engine import wheels
from fedort.engine.compute import Compute
from fedort.engine.gpu import availability, trial, webgpu
from fedort.engine.gpu.device import named_gpu
from tests.support.engines import GPU


def test_the_trial_passes_where_the_arithmetic_is_right():
    trial.trial(Compute())


def test_a_trial_that_takes_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(availability, "PATIENCE", 0.001)
    assert "did not end within 0.001 s" in availability.failure_in_trial(named_gpu("cuda"))


@pytest.mark.training
def test_webgpu_on_the_training_wheel_names_the_command_that_gets_it(small_bundle):
    with pytest.raises(fedort.InputError, match=r"too old for WebGPU\. Run: fedort install webgpu"):
        fedort.Trainer(small_bundle, device="webgpu")


@pytest.mark.gpu
def test_a_software_adapter_is_listed_and_taken_only_on_request(cli, experiment_file, tmp_path):
    if not named_gpu(GPU).adapter.is_software:
        pytest.skip("no GPU in software")
    simulate = ["simulate", experiment_file, "-o", tmp_path / "run", "--workers", 1, "--device"]
    cli(*simulate, "webgpu", environment={webgpu.ALLOW_SOFTWARE: "0"}).fails("SwiftShader", "far more slowly")
    cli(*simulate, "webgpu:1").fails("the last GPU here is webgpu:0")
    assert Compute(device="auto").resolved().device == "cpu"


@pytest.mark.parametrize(
    ("system", "machine", "runtimes"),
    [
        ("linux", "x86_64", {"cuda13", "cuda12", "webgpu"}),
        ("linux", "aarch64", {"cuda13", "webgpu"}),
        ("win32", "AMD64", {"cuda13", "cuda12", "webgpu"}),
        ("win32", "ARM64", {"webgpu"}),
        ("darwin", "arm64", {"webgpu"}),
        ("darwin", "x86_64", set()),
    ],
)
def test_no_runtime_is_offered_that_has_no_wheel(system, machine, runtimes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        offered = {name for name in wheels.RUNTIMES if not wheels.why_not(name)}
    assert offered - {"cuda-training"} == runtimes
    assert "cuda-training" not in offered or (system, machine) == ("linux", "x86_64")
