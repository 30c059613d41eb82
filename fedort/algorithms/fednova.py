"""FedNova. Wang et al. 2020, "Tackling the Objective Inconsistency Problem"."""

from dataclasses import dataclass, replace

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.config.settings import LocalSettings
from fedort.core.arrays import Array
from fedort.rounds.messages import State


@dataclass
class FedNova(Algorithm):
    """Each client sends Δ/‖a‖₁ and ‖a‖₁, its effective number of steps."""

    local: LocalSettings

    def finish(self, client: ClientView) -> None:
        steps = self.local.effective_steps(client.steps)
        client.delta /= steps
        client.send("steps", steps)


@dataclass(frozen=True)
class FedNovaServer:
    """Multiplies the mean of the normalized changes by the mean number of steps."""

    inner: ServerRule

    def step(self, aggregate: Aggregate, state: State) -> Array:
        return self.inner.step(replace(aggregate, delta=aggregate.delta * aggregate.sent["steps"]), state)
