"""`Job`: what a server says of a run, before a device reads any data for it."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from fedort.core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run's terms, as its server states them. A server of release 1 states none, which leaves the defaults.

    `epsilon` is what all the `rounds` will spend at `delta`, or None without differential privacy.
    """

    id: str = ""
    name: str = ""
    kind: Literal["train", "evaluate"] = "train"
    rounds: int | None = None
    strategy: str = ""
    parameters: int | None = None  # how many values an update has
    columns: tuple[str, ...] = ()  # those of a table that it reads
    secure_aggregation: bool = False
    epsilon: float | None = None
    delta: float | None = None
    local_noise: bool = False  # whether each device adds all the noise that protects it
    unit: str = "client"  # or "example": what ε protects
    noise: str = "independent"
    max_participations: int | None = None
    min_separation: int = 1

    def __str__(self) -> str:
        work = f"trains for {self.rounds} rounds with {self.strategy}" if self.rounds else "trains a model"
        protections = ["secure aggregation"] * self.secure_aggregation
        if self.epsilon is not None:
            where = "the devices" if self.local_noise or self.noise == "distributed" else "the server"
            whom = " for each example" * (self.unit == "example")
            protections.append(f"ε = {self.epsilon:.4g} at δ = {self.delta}{whom}, with noise from {where}")
        elif self.unit == "example":
            protections.append("DP-SGD, whose ε depends on the site's size")
        work = work if self.kind == "train" else "only evaluates a model"
        return f"{self.name or 'the run'} ({work}; {' and '.join(protections) or 'no privacy'})"


def encode_job(job: Job) -> str:
    return msgspec.json.encode(job).decode()


def decode_job(text: str) -> Job:
    try:
        return msgspec.json.decode(text or "{}", type=Job)
    except msgspec.DecodeError as error:
        raise InputError(f"the server has a job that this fedort cannot read ({error}); upgrade it") from None
