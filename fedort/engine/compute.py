"""Where training runs: with which engine, on which device, and on how many threads."""

from typing import Any, Self

import msgspec
from msgspec.structs import replace

from fedort.core.errors import InputError, suggestion
from fedort.engine import kernels
from fedort.engine.gpu.availability import best_gpu, obstacle
from fedort.engine.gpu.device import Gpu, named_gpu
from fedort.engine.runtime import CPU, has_training, require_training, session_on
from fedort.store.bundle import ENGINES, Form


class Compute(msgspec.Struct, frozen=True):
    """The engine, device and threads to train with. Zero threads means all cores."""

    engine: str = "auto"
    device: str = "cpu"
    threads: int = 1

    def __post_init__(self) -> None:
        if self.engine not in (engines := ("auto", *ENGINES)):
            raise InputError(f"unknown engine {self.engine!r}; {suggestion(str(self.engine), engines)}")
        if self.device not in ("auto", "cpu") and not self.gpu:
            raise InputError(
                f"unknown device {self.device!r}; the choices are cpu, cuda[:N], webgpu[:N] and auto"
            )
        if self.threads < 0:
            raise InputError(f"threads is {self.threads}; give a count, or 0 for all cores")

    @property
    def gpu(self) -> Gpu | None:
        """The GPU that is named, if one is."""
        return named_gpu(str(self.device))

    @property
    def forms(self) -> tuple[Form, ...]:
        """The forms of a graph that suit the device, the quickest first."""
        return () if self.gpu else ("native", "cpu") if kernels.library() else ("cpu",)

    def resolved(self) -> Self:
        """The same choice, for this machine.

        Without `auto` or an alias. What was asked for by name is refused if it cannot be had.
        """
        if self.engine == "training":
            require_training("--engine training", "The portable engine works here")
        engine = self.engine if self.engine != "auto" else "training" if has_training() else "portable"
        if (gpu := self.gpu) and (reason := obstacle(gpu)):
            raise InputError(f"--device {self.device}: {reason}")
        gpu = best_gpu() if self.device == "auto" else gpu
        return replace(self, engine=engine, device=str(gpu or "cpu"))

    def open_session(self, model: str | bytes, options: Any) -> Any:
        return gpu.open_session(model, options) if (gpu := self.gpu) else session_on(CPU, model, options)


DEFAULT = Compute()
