"""The programs of plain training on one device, with no federation: a Trainer's, and the self-check's."""

from functools import lru_cache

from msgspec.structs import replace

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch
from fedort.algorithms.tracing.tracer import trace
from fedort.config.settings import LocalSettings
from fedort.core.manifest import Manifest
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program

_GRADIENT = "gradient"


class _Backward(Algorithm):
    def step(self, client: ClientView, batch: Batch) -> None:
        client.scratch[_GRADIENT] = client.gradient(client.weights, batch)


class _BackwardThenUpdate(_Backward):
    def finish(self, client: ClientView) -> None:
        client.descend(client.scratch[_GRADIENT])


class _Forward(Algorithm):
    def step(self, client: ClientView, batch: Batch) -> None:
        """A step with no gradient still runs the model."""


def statistics(manifest: Manifest) -> Program:
    """A step that only moves BatchNorm's statistics."""
    return trace(_Forward(), LocalSettings(), ParameterSplit(manifest)).program


def fused(local: LocalSettings, split: ParameterSplit) -> Program:
    """A step in one graph."""
    return trace(Algorithm(), local, split).program


def unfused(local: LocalSettings, split: ParameterSplit) -> Program:
    """A step in two graphs, between which its gradient can be read and changed."""
    program = trace(_BackwardThenUpdate(), local, split).program
    return replace(program, stages=tuple(replace(stage, method="step") for stage in program.stages))


@lru_cache(maxsize=1)  # each of the self-check's comparisons needs it
def gradients(manifest: Manifest) -> Program:
    """A step that only stores its gradient."""
    return trace(_Backward(), LocalSettings(), ParameterSplit(manifest)).program


def gradient_tensors(program: Program, manifest: Manifest) -> dict[str, str]:
    """The name of the tensor in which such a program stores each weight's gradient."""
    (stored,) = (variable for variable in program.variables if variable.name == _GRADIENT)
    return dict(zip((p.name for p in manifest.trainable), stored.tensors, strict=True))
