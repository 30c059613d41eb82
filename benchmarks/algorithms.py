"""The CPU time of a client's round under each algorithm, divided by FedAvg's, on one thread.

Usage: python -m benchmarks.algorithms [--engine ENGINE] [--turns N]

The algorithms take turns, so that a change in the machine's load affects them all.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import fedort
from fedort.data.loading import load
from fedort.engine.compute import Compute
from fedort.participant import Participant
from fedort.rounds.messages import Checkpoint, Task
from fedort.rounds.personal import ParameterSplit
from fedort.run.algorithm import trace_algorithm, with_parts
from fedort.store.bundle import Bundle
from fedort.strategies.channels import Channels
from fedort.strategies.named import make_strategy

NAMES = ("fedavg", "fedprox", "scaffold", "feddyn", "fedsam", "ditto", "moon")
WORKLOADS = {"mlp": (10, 200), "lenet": (64, 20), "cnn": (32, 4)}  # the batch size, and the steps in a round


def client_round(name: str, bundle: Bundle, batch: int, steps: int, compute: Compute) -> Callable[[], object]:
    """A function that does one client's round."""
    table = {"rounds": 1, "model": {"name": "mlp"}, "local": {"batch_size": batch}, "strategy": name}
    experiment, split = fedort.Experiment.from_dict(table), ParameterSplit(bundle.manifest)
    strategy, participant = make_strategy(experiment.strategy), Participant(bundle, compute)
    if strategy.algorithm:
        traced = trace_algorithm(
            strategy.algorithm, strategy.server_rule, experiment.local, bundle, split, False
        )
        participant.program = with_parts(traced, bundle)
    channels = Channels(strategy, split, experiment, participant.program)
    task = Task("train", 1, 0, experiment.local, rule=strategy.local_rule, algorithm=channels.traced)
    given, random = channels.broadcast(Checkpoint(0, bundle.initial_weights())), np.random.default_rng(0)
    examples = random.random((batch * steps, 1, 28, 28), np.float32), random.integers(10, size=batch * steps)
    data = load(examples, bundle.signature)
    state = participant.work(task, given, "client", data, {})[1]
    return lambda: participant.work(task, given, "client", data, state)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--turns", type=int, default=15)
    options = parser.parse_args()
    print("| Model | Batch | Steps |", " | ".join(NAMES[1:]), "|\n" + "|---" * (2 + len(NAMES)) + "|")
    for model, (batch, steps) in WORKLOADS.items():
        with tempfile.TemporaryDirectory() as folder:
            fedort.prepare(fedort.Experiment.from_dict({"rounds": 1, "model": {"name": model}}), folder)
            bundle, compute = Bundle.open(Path(folder)), Compute(options.engine).resolved()
            rounds = [client_round(name, bundle, batch, steps, compute) for name in NAMES]
            seconds = np.empty((options.turns, len(NAMES)))
            for turn, at in np.ndindex(seconds.shape):
                start = time.process_time()
                rounds[at]()
                seconds[turn, at] = time.process_time() - start
        ratios = np.median(seconds[:, 1:] / seconds[:, :1], axis=0)
        print(f"| `{model}` | {batch} | {steps} |", " | ".join(f"{x:.2f}" for x in ratios), "|", flush=True)


if __name__ == "__main__":
    main()
