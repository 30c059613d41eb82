"""`Algorithm`, the base class of a client's side of a federated algorithm."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedort.algorithms.tracing.client import ClientView
    from fedort.algorithms.tracing.model import Batch
    from fedort.config.experiment import Experiment


class Algorithm:
    """What a client does in a round. As it stands it is FedAvg's, and a subclass overrides what differs.

    fedort calls the methods at start-up with traced values, and clients run the graphs that result.
    """

    own_weights: str | None = None  # the kept vector that a client evaluates and exports, once it has one

    def begin(self, client: ClientView) -> None:
        """Runs once, before the first step."""

    def step(self, client: ClientView, batch: Batch) -> None:
        """Runs for each batch."""
        client.descend(client.gradient(client.weights, batch))

    def finish(self, client: ClientView) -> None:
        """Runs once, after the last step. Then `client.delta` is sent."""

    def check(self, experiment: Experiment) -> None:
        """Runs at start-up, and may refuse settings that do not suit it by raising `fedort.InputError`."""


def is_built_in(algorithm: Algorithm) -> bool:
    return type(algorithm).__module__.startswith("fedort.")
