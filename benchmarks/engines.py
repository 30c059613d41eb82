"""The time of one training step on each engine, for the built-in models, on one thread.

Usage: python -m benchmarks.engines [--stock PYTHON]

With --stock, the portable engine also runs under that interpreter, which has stock onnxruntime. Each engine
has its own process. They run alternately, so that a change in the machine's load affects them all.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import fedort

BATCHES = (10, 64)
STEPS = {"mlp": 200, "lenet": 20, "cnn": 3}  # in one turn


def take_turns(bundle: str, engine: str, momentum: str) -> None:
    """For each line `BATCH STEPS` that comes in, print the CPU seconds of a step."""
    trainer = fedort.Trainer(bundle, engine=engine, momentum=float(momentum), fused=True)
    random, start = np.random.default_rng(0), trainer.get_vector()
    data = random.random((640, 1, 28, 28), np.float32), random.integers(10, size=640)
    for line in sys.stdin:
        batch, steps = map(int, line.split())
        trainer.set_vector(start)
        clock = []  # from the end of the first step, so that reading the data does not count
        trainer.fit(
            data, steps=steps + 1, batch_size=batch, on_step=lambda _, c=clock: c.append(time.process_time())
        )
        print((clock[-1] - clock[0]) / steps, flush=True)


def compare(model: str, bundle: Path, contestants: dict[str, tuple[str, str]], options) -> None:
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes = {
            name: stack.enter_context(
                subprocess.Popen([python, __file__, "--as", bundle, engine, str(options.momentum)], **pipes)
            )
            for name, (python, engine) in contestants.items()
        }
        for batch in BATCHES:
            seconds = {name: [] for name in processes}
            for _ in range(options.turns):
                for name, process in processes.items():
                    print(batch, STEPS[model], file=process.stdin)
                    seconds[name].append(float(process.stdout.readline()))
            ratios = {name: np.median(np.divide(own, seconds["training"])) for name, own in seconds.items()}
            cells = (f"{1e3 * np.median(own):.2f} ms ({ratios[name]:.2f}×)" for name, own in seconds.items())
            print(f"| {model} | {batch} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--stock", metavar="PYTHON", help="an interpreter with fedort and stock onnxruntime")
    parser.add_argument("--momentum", type=float, default=0.0)
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--as", dest="contestant", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        return take_turns(*options.contestant)

    contestants = {engine: (sys.executable, engine) for engine in ("training", "portable")}
    if options.stock:
        contestants["portable, stock onnxruntime"] = options.stock, "portable"
    print("| Model | Batch |", " | ".join(contestants), "|\n" + "|---" * (2 + len(contestants)) + "|")
    for model in STEPS:
        with tempfile.TemporaryDirectory() as folder:
            experiment = fedort.Experiment.from_dict({"rounds": 1, "model": {"name": model}})
            compare(model, fedort.prepare(experiment, folder), contestants, options)
    return None


if __name__ == "__main__":
    main()
