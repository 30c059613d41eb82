"""Simulates a pretrained example, and prints its accuracy before and after training."""

import shutil
from pathlib import Path

import fedort


def federate(experiment_file: Path, folder: Path) -> None:
    experiment = fedort.Experiment.load(shutil.copy(experiment_file, folder))
    run = fedort.simulate(experiment, folder / "run", on_round=print)
    before = fedort.evaluate(run, experiment.data.test, metrics=[], round=0)["accuracy"]
    last, exported = run.metrics[-1], run.export(folder / "trained.onnx")
    print(f"accuracy: {before:.3f} before, {last['test_accuracy']:.3f} after")
    print(f"each client sends {last['bytes_up'] // last['clients']:,} bytes a round")
    print(f"{exported} has {exported.stat().st_size:,} bytes")
