"""Federated learning for any ONNX model. The names here are the whole public API."""

import importlib
from typing import TYPE_CHECKING

from fedort.core.text import escape_log_records as _escape_log_records

if TYPE_CHECKING:
    from fedort import strategies
    from fedort.client import Client
    from fedort.client.control import Activity
    from fedort.core.errors import DivergedError, FedortError, InputError
    from fedort.core.experiment import Experiment
    from fedort.engine.predictor import Predictor
    from fedort.engine.trainer import Trainer
    from fedort.host.callbacks import Round
    from fedort.preparation import prepare
    from fedort.preparation.blocks import onnxblock as onnxblock
    from fedort.reporting import report
    from fedort.reporting.events import tensorboard
    from fedort.server import Server
    from fedort.simulation import simulate
    from fedort.store.run import Run
    from fedort.sweeping import sweep

__all__ = [
    "Activity",
    "Client",
    "DivergedError",
    "Experiment",
    "FedortError",
    "InputError",
    "Predictor",
    "Round",
    "Run",
    "Server",
    "Trainer",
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
    "Client": "client",
    "DivergedError": "core.errors",
    "Experiment": "core.experiment",
    "FedortError": "core.errors",
    "InputError": "core.errors",
    "Predictor": "engine.predictor",
    "Round": "host.callbacks",
    "Run": "store.run",
    "Server": "server",
    "Trainer": "engine.trainer",
    "onnxblock": "preparation.blocks",  # not in __all__, since only the training wheel has it
    "prepare": "preparation",
    "report": "reporting",
    "simulate": "simulation",
    "sweep": "sweeping",
    "tensorboard": "reporting.events",
}

_escape_log_records()


def __getattr__(name: str) -> object:
    if name in ("strategies", "flower"):  # the second needs an extra, so `import *` leaves it out
        return importlib.import_module(f"fedort.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fedort' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedort.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
