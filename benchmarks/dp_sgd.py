"""A step of DP-SGD in fedort and in Opacus, on one thread. It needs torch and opacus.

Usage: python benchmarks/dp_sgd.py [BATCH_SIZE]

Both draw Poisson batches. fedort's noise is cryptographic, and Opacus keeps its default, which is not.
"""

import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import opacus
import torch
from torch import nn

import fedort
from fedort.config.settings import LocalSettings
from fedort.data.dataset import Dataset
from fedort.participant import Participant
from fedort.rounds.messages import DpSgd, Task
from fedort.store.bundle import Bundle

STEPS, TURNS, SIZE = 20, 7, int(sys.argv[1]) if sys.argv[1:] else 32
X = np.random.default_rng(0).random((STEPS * SIZE, 1, 28, 28), np.float32)
Y = np.arange(STEPS * SIZE) % 10
MODELS = {
    "mlp": lambda: [
        nn.Flatten(),
        nn.Linear(784, 200),
        nn.ReLU(),
        nn.Linear(200, 200),
        nn.ReLU(),
        nn.Linear(200, 10),
    ],
    "cnn": lambda: [
        *(nn.Conv2d(1, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 10)),
    ],
}


def ours(name: str, folder: Path) -> Callable[[], object]:
    model = {"name": name, "input_shape": [1, 28, 28], "classes": 10}
    bundle = Bundle.open(fedort.prepare(fedort.Experiment.from_dict({"rounds": 1, "model": model}), folder))
    assert bundle.manifest.size == sum(
        weight.numel() for weight in nn.Sequential(*MODELS[name]()).parameters()
    )
    data = Dataset(dict(zip((field.name for field in bundle.signature), (X, Y), strict=True)), "random")
    task = Task("train", 1, 0, LocalSettings(batch_size=SIZE), dp_sgd=DpSgd(1.0, 1.0, None, 1e-5, 1))
    participant, given = Participant(bundle), {"weights": bundle.initial_weights()}
    return lambda: participant.work(task, given, "site", data, {})


def theirs(name: str, mode: str) -> Callable[[], object]:
    model, data = (
        nn.Sequential(*MODELS[name]()),
        torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y)),
    )
    loss = nn.CrossEntropyLoss()
    model, optimizer, *own_loss, batches = opacus.PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(data, SIZE),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )

    def epoch() -> None:
        for x, y in batches:
            optimizer.zero_grad()
            next(iter(own_loss), loss)(model(x), y).backward()
            optimizer.step()

    return epoch


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(
        "| ms a step | fedort | Opacus | Opacus, ghost clipping | Its best ÷ fedort |\n|---|---|---|---|---|"
    )
    for name in MODELS:
        with tempfile.TemporaryDirectory() as scratch:
            contenders = [ours(name, Path(scratch, "bundle")), theirs(name, "hooks"), theirs(name, "ghost")]
            seconds: list[list[float]] = [[] for _ in contenders]
            for _ in range(1 + TURNS):  # in turns, so that all meet the same machine
                for epoch, own in zip(contenders, seconds, strict=True):
                    began = time.perf_counter()
                    epoch()
                    own.append(time.perf_counter() - began)
        times = [1000 * statistics.median(own[1:]) / STEPS for own in seconds]
        print(
            f"| `{name}` | {' | '.join(f'{x:.1f}' for x in times)} | {min(times[1:]) / times[0]:.2f}× |",
            flush=True,
        )
