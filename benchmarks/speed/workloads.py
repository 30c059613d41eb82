"""The workloads, and what fedort should reach on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import fedort
from benchmarks.speed.contenders.architectures import DENSE
from benchmarks.speed.contenders.job import Job
from benchmarks.speed.launchers import (
    ON_ONE_CORE,
    PAPER_TRAINERS,
    PREPARING,
    SCALED,
    SERVERS,
    SIMULATORS,
    TRAINERS,
    UNTUNED,
    Contender,
)

Measure = Literal["seconds", "launch", "megabytes", "server_megabytes"]


@dataclass(frozen=True)
class Target:
    """A goal for a ratio: the best rival's figure divided by fedort's."""

    measure: Measure
    rivals: tuple[str, ...]
    must: float | None = None
    aim: float | None = None


@dataclass(frozen=True)
class Workload:
    job: Job
    contenders: Mapping[str, Contender]
    targets: tuple[Target, ...] = ()

    @property
    def has_server(self) -> bool:
        return self.contenders is SERVERS

    @property
    def is_paper(self) -> bool:
        return self.contenders is PAPER_TRAINERS

    @property
    def uses_fashion_mnist(self) -> bool:
        return self.contenders not in (SERVERS, PAPER_TRAINERS, PREPARING)

    def steps(self, job: Job) -> int | None:
        """The steps in a round, if this workload times steps. None if it times rounds."""
        return (
            math.ceil(job.examples / job.batch_size)
            if self.contenders in (TRAINERS, PAPER_TRAINERS)
            else None
        )


def work(job: Job) -> float:
    """The multiplications in an MLP's forward passes over one round."""
    return (
        job.seats
        * job.examples
        / job.clients
        * sum(layer.inputs * layer.outputs for layer in DENSE[job.model])
    )


def _from_file(name: str) -> Job:
    experiment = fedort.Experiment.load(Path(__file__).parents[2] / "simulations" / name)
    local, cohort = experiment.local, experiment.round.clients or 0
    sizes = {"clients": experiment.data.clients, "cohort": cohort, "batch_size": local.batch_size}
    return Job(
        experiment.rounds, experiment.model.name, lr=local.lr, eval_every=experiment.eval_every, **sizes
    )


def _step(model: str, batch_size: int, steps: int, *goals: float) -> Workload:
    job = Job(rounds=8, model=model, batch_size=batch_size, examples=batch_size * steps)
    return Workload(job, TRAINERS, (Target("seconds", ("pytorch",), *goals),))


def _paper(model: str, batch_size: int, steps: int, size: int = 32) -> dict[str, Workload]:
    job = Job(rounds=6, model=model, batch_size=batch_size, examples=batch_size * steps, size=size, lr=0.01)
    return {f"paper-{model}": Workload(job, PAPER_TRAINERS)}


PAPER_GOALS = {"geometric mean": (1.2, 1.5), "worst": (0.9, 1.1)}  # PyTorch's time over ours: must, and aim
_DEVICE = _from_file("device.toml")
_BASE = replace(_DEVICE, rounds=4)
SCALE_BASE = "scale-base"

WORKLOADS = {
    "device": Workload(
        _DEVICE,
        # Flower's actors idle between such short tasks, so one more actor than cores is a little faster.
        SIMULATORS
        | {"flower": replace(SIMULATORS["flower"], settings=(f"processes={Job.processes + 1}",))}
        | UNTUNED,
        (
            Target("seconds", ("flower-untuned",), 35, 60),
            Target("seconds", ("pfl-untuned",), 4.5, 8),
            *(Target("seconds", (rival,)) for rival in ("flower", "pfl")),
            Target("seconds", ("bare",), aim=1),
            Target("launch", ("flower",), 5, 10),
        ),
    ),
    "device-one-core": Workload(_DEVICE, ON_ONE_CORE, (Target("seconds", ("jax",), 1, 1.5),)),
    "silo": Workload(
        _from_file("silo.toml"),
        SIMULATORS,
        (Target("seconds", ("flower", "pfl"), 1.3, 2), Target("seconds", ("bare",))),
    ),
    "wire": Workload(
        Job(rounds=4, clients=8),
        SERVERS,
        (
            *(Target("seconds", (rival,), 5) for rival in ("flower", "superlink")),
            Target("seconds", ("bare",), 1 / 1.4, 1 / 1.2),
            *(Target("server_megabytes", (rival,), 7) for rival in ("flower", "superlink")),
            Target("megabytes", ("flower", "superlink")),
        ),
    ),
    "step-cnn": _step("cnn", 64, 8, 1, 1.3),
    "step-lenet": _step("lenet", 64, 40),
    "step-mlp": _step("mlp", 10, 400),
    **_paper("resnet20-bn", 32, 4),
    **_paper("resnet18-gn", 20, 1),
    **_paper("mobilenet", 32, 2),
    **_paper("cnn-3x3", 10, 20),
    **_paper("char-lstm", 10, 8, size=80),
    **_paper("transformer", 16, 3, size=64),
    "prepare": Workload(Job(rounds=2), PREPARING, (Target("seconds", ("release-1",), 5, 10),)),
    SCALE_BASE: Workload(replace(_BASE, rounds=_DEVICE.rounds), SCALED),
    "scale-cohort": Workload(replace(_BASE, cohort=10 * _BASE.cohort), SCALED),
    "scale-model": Workload(replace(_BASE, model="wide-mlp"), SCALED),
    "scale-data": Workload(replace(_BASE, examples=10 * _BASE.examples), SCALED),
}
ON_A_GPU = ["step", "paper", "silo"]
BY_DEFAULT = ["device", "silo", "wire", "step", "paper", "prepare"]
