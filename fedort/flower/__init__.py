"""fedort's clients in a Flower federation, and Flower's strategies in fedort. See docs/flower.md."""

from importlib.util import find_spec

if find_spec("flwr") is None:
    raise ModuleNotFoundError('fedort.flower needs an extra: pip install "fedort[flower]"', name="flwr")

from fedort.flower.clients import NumPyClient, client_app
from fedort.flower.reducer import strategy
from fedort.flower.serving import evaluate_fn, export, initial_arrays

__all__ = ["NumPyClient", "client_app", "evaluate_fn", "export", "initial_arrays", "strategy"]
