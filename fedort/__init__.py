"""Federated learning for any ONNX model. The names here are the whole public API."""

import importlib
from typing import TYPE_CHECKING

from fedort.core.text import escape_log_records as _escape_log_records

if TYPE_CHECKING:
    from fedort import algorithms, strategies
    from fedort.algorithms.algorithm import Algorithm
    from fedort.client.client import Client
    from fedort.client.control import Activity
    from fedort.config.experiment import Experiment
    from fedort.core.errors import DivergedError, FedortError, InputError
    from fedort.engine.predictor import Predictor
    from fedort.engine.trainer import Trainer
    from fedort.evaluating.evaluate import evaluate
    from fedort.evaluating.generate import generate
    from fedort.evaluating.predict import predict
    from fedort.preparation.blocks import onnxblock as onnxblock
    from fedort.preparation.prepare import prepare
    from fedort.reporting.events import tensorboard
    from fedort.reporting.report import report
    from fedort.run.callbacks import Round
    from fedort.server.server import Server
    from fedort.simulation.simulate import simulate
    from fedort.store.run import Run
    from fedort.sweeping.sweep import sweep
    from fedort.wire.job import Job

__all__ = [
    "Activity",
    "Algorithm",
    "Client",
    "DivergedError",
    "Experiment",
    "FedortError",
    "InputError",
    "Job",
    "Predictor",
    "Round",
    "Run",
    "Server",
    "Trainer",
    "algorithms",
    "evaluate",
    "generate",
    "predict",
    "prepare",
    "report",
    "simulate",
    "strategies",
    "sweep",
    "tensorboard",
]

# Imported on first use, so that a device loads only what a client needs.
_HOMES = {
    "Activity": "client.control",
    "Algorithm": "algorithms.algorithm",
    "Client": "client.client",
    "DivergedError": "core.errors",
    "Experiment": "config.experiment",
    "FedortError": "core.errors",
    "InputError": "core.errors",
    "Job": "wire.job",
    "Predictor": "engine.predictor",
    "Round": "run.callbacks",
    "Run": "store.run",
    "Server": "server.server",
    "Trainer": "engine.trainer",
    "evaluate": "evaluating.evaluate",
    "generate": "evaluating.generate",
    "predict": "evaluating.predict",
    "onnxblock": "preparation.blocks",  # not in __all__, since only the training wheel has it
    "prepare": "preparation.prepare",
    "report": "reporting.report",
    "simulate": "simulation.simulate",
    "sweep": "sweeping.sweep",
    "tensorboard": "reporting.events",
}

_escape_log_records()


def __getattr__(name: str) -> object:
    if name in ("algorithms", "strategies", "flower"):  # the last needs an extra, so `import *` leaves it out
        return importlib.import_module(f"fedort.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fedort' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedort.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
