"""Cohort rules choose which clients train in a round, in place of a uniform draw."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fedort.config.user_code import users_code
from fedort.core.errors import InputError
from fedort.rounds.messages import Participation


class Candidate:
    """A client that could train now, with what is known from the rounds in which its updates counted."""

    id: str
    participations: int
    last_round: int  # 0 until it has taken part

    def __init__(self, client: str, past: Participation, is_private: bool) -> None:
        self.id, self.participations, self.last_round = client, past.count, past.last_round
        self._past, self._is_private = past, is_private

    @property
    def loss(self) -> float | None:
        """Its mean training loss when it last took part, or None if it has not."""
        return self._reported("loss").loss

    @property
    def examples(self) -> int | None:
        """How many examples it last trained on, or None if it has not."""
        return self._reported("examples").examples

    def _reported(self, what: str) -> Participation:
        if self._is_private:
            raise InputError(
                f"the cohort rule reads a client's {what}, which [privacy] hides from the server; choose by "
                "participations and last_round"
            )
        return self._past


@dataclass(frozen=True)
class Draw:
    """A request for `count` of the candidates. They are sorted by id, and `random` follows from the seed."""

    round: int
    count: int
    candidates: Sequence[Candidate]
    random: np.random.Generator


class CohortRule(Protocol):
    """A rule for choosing clients."""

    def choose(self, draw: Draw) -> Iterable[Candidate | str]:
        """Return `draw.count` different candidates, or their ids."""
        ...


def chosen_by(rule: CohortRule, draw: Draw) -> tuple[str, ...]:
    """The ids that the rule chooses. Raises InputError unless they are what was asked for."""
    with users_code(f"round {draw.round}: the strategy's cohort rule"):
        chosen = tuple(str(getattr(client, "id", client)) for client in rule.choose(draw))
    if strangers := set(chosen) - {candidate.id for candidate in draw.candidates}:
        raise InputError(f"round {draw.round}: the cohort rule chose {min(strangers)}, which is no candidate")
    if not len(chosen) == len(set(chosen)) == draw.count:
        raise InputError(
            f"round {draw.round}: the cohort rule must choose draw.count = {draw.count} different clients, "
            f"and it chose {len(chosen)}, of which {len(set(chosen))} differ"
        )
    return chosen
