"""What each kind of `data.augment` adds to a training step, in microseconds of CPU time."""

import itertools
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

import fedort
from fedort.config import validation
from fedort.config.settings import Schema
from fedort.data.augmentation.augmenter import augmented
from fedort.data.loading import load
from fedort.store.bundle import Bundle

BATCH, STEPS = 32, 200
SHAPES = (1, 28, 28), (3, 32, 32)
KINDS = {kind: kind for kind in ("crop", "flip", "rotation", "cutout", "noise")}
KINDS["bilinear rotation"] = {"kind": "rotation", "interpolation": "bilinear"}


def best(work, steps):
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return round(1e6 * min(times) / steps)


def measure(shape, folder):
    data = np.random.default_rng(0).random((BATCH, *shape), np.float32), np.arange(BATCH) % 10
    costs = {}
    for name, steps in ("lenet", STEPS), ("cnn", STEPS // 10):
        experiment = fedort.Experiment.from_dict({"rounds": 1, "model": {"name": name, "input_shape": shape}})
        bundle = fedort.prepare(experiment, folder / name)
        trainer = fedort.Trainer(bundle, fused=True)
        costs[f"a step of {name}"] = best(lambda t=trainer, n=steps: t.fit(data, steps=n), steps)
    signature = Bundle.open(bundle).signature
    for name, entry in KINDS.items():
        schema = validation.convert({"augment": entry, "mean": 0.5, "std": 0.25}, Schema)
        batch = load(data, signature, schema=schema)
        costs[name] = best(
            lambda b=batch: deque(augmented(itertools.repeat(b, STEPS), b.schema, signature, 0), 0), STEPS
        )
    return costs


if __name__ == "__main__":
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            print(shape, measure(shape, Path(folder)))
