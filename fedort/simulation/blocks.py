"""The pieces in which a round's work is handed to a backend."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import msgspec

from fedort.core.messages import Broadcast, Task, Update

_LEAST_BLOCKS = 16  # enough to keep the workers evenly busy
_LARGEST_BLOCK = 8


class Cohort(msgspec.Struct, frozen=True):
    """What secure aggregation tells a client of its round."""

    size: int
    weight: float


class Block(msgspec.Struct, frozen=True):
    """Clients whose updates one worker sums, in this order."""

    task: Task
    clients: tuple[str, ...]
    faulty: frozenset[str]
    committed: int  # the last round that is; what the clients keep belongs to the next
    cohort: Cohort | None = None


class ClientDiverged(Exception):
    def __init__(self, client: str) -> None:
        super().__init__(client)
        self.client = client


class Backend(Protocol):
    def run(self, blocks: Sequence[Block], broadcasts: Mapping[int, Broadcast]) -> Iterator[Update]:
        """The sum of each block, in order. Each lasts until the next is asked for."""
        ...

    def close(self) -> None: ...


def into_blocks(
    tasks: Mapping[str, Task],
    presum: bool,
    committed: int,
    is_faulty: Callable[[str], bool],
    cohort: Cohort | None,
) -> list[Block]:
    """The blocks depend on the cohort alone, so sums round the same way on any machine."""
    groups = defaultdict(list)
    for client in sorted(tasks):
        groups[tasks[client].round].append(client)
    size = min(_LARGEST_BLOCK, max(1, len(tasks) / _LEAST_BLOCKS)) if presum else 1
    blocks = []
    for _, clients in sorted(groups.items()):
        count = max(1, round(len(clients) / size))
        for start, end in itertools.pairwise(len(clients) * at // count for at in range(count + 1)):
            members = tuple(clients[start:end])
            faulty = frozenset(filter(is_faulty, members))
            blocks.append(Block(tasks[members[0]], members, faulty, committed, cohort))
    return blocks
