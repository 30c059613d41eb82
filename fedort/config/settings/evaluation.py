"""The [evaluation] table."""

from typing import Annotated, Literal

from msgspec import Meta

from fedort.config.settings.base import Fraction, Names, Section
from fedort.core.randomness import chance


class EvaluationSettings(Section, frozen=True, kw_only=True):
    """Which metrics judge the model, and on which clients."""

    metrics: Names | None = None
    clients: Literal["cohort", "all"] = "cohort"
    unseen_clients: Names | Fraction | None = None  # those that never train: their ids, or their share
    initial: bool = False
    by_client: bool | None = None
    bins: Annotated[int, Meta(ge=16, le=2**16)] = 2048
    only: bool = False  # nothing is trained, and every client scores the model as it is given

    def training_count(self, clients: int) -> int:
        """How many of so many clients train. With a share it is the expected number, as a server has it."""
        if isinstance(self.unseen_clients, float):
            return round(clients * (1 - self.unseen_clients))
        return clients - len(set(self.unseen_clients or ()))

    def is_unseen(self, client: str, seed: int) -> bool:
        """Whether a client never trains. That follows from its id, so a server need not know the others."""
        if isinstance(self.unseen_clients, float):
            return chance(seed, "unseen", client) < self.unseen_clients
        return client in (self.unseen_clients or ())
