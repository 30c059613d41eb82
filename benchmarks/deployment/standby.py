"""Back up a busy run at random moments, and have a standby go on from each copy with the same devices.

Usage: python benchmarks/deployment/standby.py [TAKEOVERS]

The first server goes on for a few rounds after each backup before it is killed, so devices must go back.
"""

import random
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from harness import trial, until

import fedort
from fedort.store.backup import back_up

SIZES = {"north": 90, "south": 50, "west": 70}
KEYS = {"strategy.name": "scaffold", "strategy.personal": "*.bias", "server.keep_states": 100}


def gap(model: Path, weights: dict[str, np.ndarray]) -> float:
    own = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(model).graph.initializer}
    return max(float(abs(own[name] - weights[name]).max()) for name in weights)


if __name__ == "__main__":
    takeovers, chance = int(sys.argv[1]) if sys.argv[1:] else 30, random.Random(0)
    settings = [f"{key}={value}" for key, value in KEYS.items()]
    with trial() as t:
        t.lay_out(32, SIZES)
        clients, lags = [t.client(name, None, "--model", f"{name}.onnx") for name in SIZES], []
        for number in range(takeovers):
            run, copy = f"run-{number}", f"run-{number + 1}" if number + 1 < takeovers else "run"
            done, server = t.rounds_done(run), t.server(*settings, run=run)
            until(lambda run=run, done=done: t.rounds_done(run) > done)
            for _ in range(3):
                time.sleep(chance.uniform(0, 0.2))
                made = back_up(t.folder / run, t.folder / copy)
            time.sleep(chance.uniform(0, 0.3))
            server.kill()
            server.wait()
            lags.append(t.rounds_done(run) - made.round)

        t.finish(t.server(*settings, f"rounds={t.rounds_done() + 3}"), *clients)
        worst, simulated = t.gap_to_simulation(KEYS), fedort.Run(t.folder / "simulated")
        worst = max(
            worst, *(gap(t.folder / f"{name}.onnx", simulated.weights(client=name)) for name in SIZES)
        )
        print(
            f"{takeovers} takeovers in {t.rounds_done()} rounds, from backups up to {max(lags)} rounds old;"
        )
        print(f"the largest difference in a weight, personal ones included, is {worst:g}")
        sys.exit(worst > 1e-6)
