"""Where training runs: with which engine, on which device, and on how many threads."""

import re
from typing import Self

import msgspec
from msgspec.structs import replace

from fedort.core.errors import InputError, suggestion
from fedort.engine import cuda, kernels
from fedort.engine.runtime import has_training, require_training
from fedort.store.bundle import ENGINES, Form

GPU_NAME = r"(cuda|gpu)(:[0-9]{1,4})?"


class Compute(msgspec.Struct, frozen=True):
    """The engine, device and threads to train with. Zero threads means all cores."""

    engine: str = "auto"
    device: str = "cpu"
    threads: int = 1

    def __post_init__(self) -> None:
        if self.engine not in (engines := ("auto", *ENGINES)):
            raise InputError(f"unknown engine {self.engine!r}; {suggestion(str(self.engine), engines)}")
        if not re.fullmatch(f"auto|cpu|{GPU_NAME}", str(self.device)):
            raise InputError(f"unknown device {self.device!r}; the choices are cpu, cuda, cuda:N and auto")
        if self.threads < 0:
            raise InputError(f"threads is {self.threads}; give a count, or 0 for all cores")

    @property
    def gpu(self) -> int | None:
        """The number of the CUDA device that is named, if one is."""
        return None if self.device in ("auto", "cpu") else int(self.device.partition(":")[2] or 0)

    @property
    def forms(self) -> tuple[Form, ...]:
        """The forms of a graph that suit the device, the quickest first."""
        return () if self.gpu is not None else ("native", "cpu") if kernels.library() else ("cpu",)

    def resolved(self) -> Self:
        """The same choice, for this machine.

        Without `auto` or an alias. What was asked for by name is refused if it cannot be had.
        """
        if self.engine == "training":
            require_training("--engine training", "The portable engine works here")
        engine = self.engine if self.engine != "auto" else "training" if has_training() else "portable"
        gpu = self.gpu
        if gpu is not None and (obstacle := cuda.obstacle(gpu)):
            raise InputError(f"--device {self.device}: {obstacle}")
        if self.device == "auto" and not cuda.obstacle(0):
            gpu = 0
        return replace(self, engine=engine, device="cpu" if gpu is None else f"cuda:{gpu}")


DEFAULT = Compute()
