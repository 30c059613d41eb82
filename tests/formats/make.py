"""Writes a bundle, runs and clients' state in today's format. Usage: python -m tests.formats.make FOLDER

Run it once for each new format, in a folder whose path may be published, and commit that beside the others.
What is committed is never made again.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import fedort
from tests.support import federation

STATEFUL = {
    "strategy": {"name": "scaffold", "personal": ["b2"]},
    "compression.upload": {"kind": "top-k", "fraction": 0.5},
}
PRIVATE = {"clip": "adaptive", "noise_multiplier": 0.1, "secure_aggregation": True}
RUNS = {
    "simulated": STATEFUL,
    "private": {"strategy": "fedadam", "privacy": PRIVATE},
    "buffered": {"strategy": "fedbuff", "round.clients": 1, "fleet.speed": 10},
    "deployed": STATEFUL | {"data.clients": 3},
}


def run(folder, name, rounds, output=None):
    """Only the deployed run's own folder is served. Anything else is simulated."""
    experiment = fedort.Experiment.load(folder / "experiment.toml", RUNS[name] | {"rounds": rounds})
    if (output or name) != "deployed":
        return fedort.simulate(experiment, folder / (output or name), workers=1)
    with fedort.Server(experiment, folder / name, listen="127.0.0.1:0") as server, ExitStack() as stack:
        for path in (folder / "clients").iterdir():
            stack.enter_context(fedort.Client(server.address, path, state_dir=folder / "devices" / path.stem))
        return server.wait(120)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    federation.lay_out(target, "bundle")
    (target / "pooled.npz").unlink()
    fedort.prepare(federation.write_model(target / "model.onnx"), target / "bundle")
    np.savez(
        target / "weights.npz",
        **{f"{n}/{k}": v for n in RUNS for k, v in run(target, n, 2).weights().items()},
    )
