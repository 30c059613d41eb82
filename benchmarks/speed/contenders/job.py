"""The settings that the harness gives a contender, and the line that it prints after each round."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np

CORES = len(os.sched_getaffinity(0))
EVALUATION_BATCH = 256
OUTPUT = "output"  # the harness reads this named pipe, since a SuperLink discards an app's stdout
_VARIABLE = "BENCH_JOB"  # the environment reaches even the processes that a peer starts for itself


@dataclass(frozen=True)
class Job:
    rounds: int
    model: str = "mlp"
    clients: int = 1
    cohort: int = 0  # 0 means all clients
    examples: int = 60_000  # of all the clients together
    batch_size: int = 64
    lr: float = 0.05
    eval_every: int = 1
    megabytes: int = 100
    tensors: int = 2000
    width: float = 1.0  # of a paper's model, as a multiple of its usual one
    size: int = 32  # of its pictures or sequences
    device: str = "cpu"  # as fedort names it

    # fedort's settings.
    engine: str = "auto"
    kernels: bool = True
    lockstep: bool = True

    # The peers' settings.
    processes: int = CORES
    threads: int = 1
    channels_last: bool = True
    torch_optim: bool = False  # if False, the same SGD step without torch.optim's bookkeeping
    compile: bool = False
    keeps_model: bool = True  # whether Flower's actors keep their model and data from task to task
    poll_seconds: float = 0.1  # Flower's interval for polling for replies, or for its SuperExec's tasks

    data: str = field(
        default="", repr=False
    )  # the folder that the harness has written examples and weights to

    @classmethod
    def given(cls) -> Self:
        return cls(**json.loads(os.environ[_VARIABLE]))

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(asdict(self)), "FEDORT_KERNELS": str(int(self.kernels))}

    @property
    def seats(self) -> int:
        return self.cohort or self.clients

    def file(self, split: Literal["train", "test"], array: Literal["x", "y"]) -> Path:
        return Path(self.data, f"{split}_{array}.npy")

    def shares(self, split: Literal["train", "test"], count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Equal parts of the images and labels, mapped so that processes share one copy."""
        x, y = (np.asarray(np.load(self.file(split, array), mmap_mode="c")) for array in ("x", "y"))
        size = self.examples if split == "train" else len(y)
        return list(zip(np.array_split(x[:size], count), np.array_split(y[:size], count), strict=True))

    def share(self, client: int) -> list[np.ndarray]:
        """One client's images and labels."""
        size = self.examples // self.clients
        return [np.load(self.file("train", array), mmap_mode="r")[client * size :][:size] for array in "xy"]

    @property
    def model_file(self) -> Path:
        return Path(self.data, f"{self.model}.onnx")

    @property
    def bundle(self) -> Path:
        return Path(self.data, self.model)

    @property
    def weights_file(self) -> Path:
        return Path(self.data, f"{self.model}.npz")

    def initial_weights(self) -> list[np.ndarray]:
        """fedort's initial weights, by layer. After so few rounds, the accuracy depends much on them."""
        return list(np.load(self.weights_file).values())

    def evaluates(self, number: int) -> bool:
        return number % self.eval_every == 0 or number == self.rounds

    def announce(self, number: int, accuracy: float | None = None) -> None:
        """The line that the `fedort` command prints after a round."""
        score = "" if accuracy is None else f"  test_accuracy {accuracy:.4f}"
        Path(OUTPUT).write_text(f"round {number}/{self.rounds}{score}\n")
