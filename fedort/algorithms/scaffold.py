"""SCAFFOLD. Karimireddy et al. 2020, "Stochastic Controlled Averaging for Federated Learning", option II."""

from dataclasses import dataclass

from fedort.aggregation.server_rules import Aggregate, ServerRule
from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.tracing.client import ClientView
from fedort.algorithms.tracing.model import Batch
from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.rounds.messages import State

CONTROL = "fedort/control"  # c on the server and cᵢ on a client. The prefix keeps it from a user's own state


class Scaffold(Algorithm):
    """w −= lr·(g + c − cᵢ) in each of K steps, and then  cᵢ += −c − Δ/(K·lr).

    The correction follows the optimizer's step, since within the momentum it would diverge.
    """

    def begin(self, client: ClientView) -> None:
        client.scratch["correction"] = (client.kept[CONTROL] - client.server[CONTROL]) * client.lr

    def step(self, client: ClientView, batch: Batch) -> None:
        client.descend(client.gradient(client.weights, batch))
        client.weights += client.scratch["correction"]

    def finish(self, client: ClientView) -> None:
        change = client.delta / (client.steps * -client.lr) - client.server[CONTROL]
        client.send(CONTROL, change, accumulate=True)  # so that c stays the mean of the cᵢ under compression

    def check(self, experiment: Experiment) -> None:
        if not experiment.data.clients:
            raise InputError(
                "SCAFFOLD averages control variates over the population, so it needs data.clients"
            )


@dataclass(frozen=True)
class ScaffoldServer:
    """c += Σ Δcᵢ / N, beside the step of another server rule."""

    inner: ServerRule

    def step(self, aggregate: Aggregate, state: State) -> Array:
        control = state.pop(CONTROL, 0) + aggregate.sent[CONTROL] * aggregate.participation
        step = self.inner.step(aggregate, state)
        state[CONTROL] = control
        return step
