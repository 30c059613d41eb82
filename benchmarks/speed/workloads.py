"""The workloads, and what fedort should reach on them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import fedort
from benchmarks.speed.contenders.architectures import DENSE
from benchmarks.speed.contenders.job import Job
from benchmarks.speed.launchers import SCALED, SERVERS, SIMULATORS, TRAINERS, Contender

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

    def steps(self, job: Job) -> int | None:
        """The steps in a round, if this workload times steps. None if it times rounds."""
        return math.ceil(job.examples / job.batch_size) if self.contenders is TRAINERS else None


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


_DEVICE = _from_file("device.toml")
_BASE = replace(_DEVICE, rounds=4)
SCALE_BASE = "scale-base"

WORKLOADS = {
    "device": Workload(
        _DEVICE,
        # Flower's actors idle between such short tasks, so one more actor than cores is a little faster.
        SIMULATORS | {"flower": replace(SIMULATORS["flower"], settings=(f"processes={Job.processes + 1}",))},
        (
            Target("seconds", ("flower",), 25, 50),
            Target("seconds", ("pfl",), 3.5, 7),
            Target("seconds", ("bare",), aim=1),
            Target("launch", ("flower",), 5, 10),
        ),
    ),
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
            Target("seconds", ("bare",), aim=1 / 1.3),
            *(Target("server_megabytes", (rival,), 7) for rival in ("flower", "superlink")),
            Target("megabytes", ("flower", "superlink")),
        ),
    ),
    "step-cnn": _step("cnn", 64, 8, 1, 1.3),
    "step-lenet": _step("lenet", 64, 40),
    "step-mlp": _step("mlp", 10, 400),
    SCALE_BASE: Workload(replace(_BASE, rounds=_DEVICE.rounds), SCALED),
    "scale-cohort": Workload(replace(_BASE, cohort=10 * _BASE.cohort), SCALED),
    "scale-model": Workload(replace(_BASE, model="wide-mlp"), SCALED),
    "scale-data": Workload(replace(_BASE, examples=10 * _BASE.examples), SCALED),
}
BY_DEFAULT = ["device", "silo", "wire", "step"]
