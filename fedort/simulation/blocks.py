"""Blocks: the groups of clients in which a round's work is handed to a backend."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Protocol

import msgspec

from fedort.rounds.messages import Broadcast, Checkpoint, Task, Update

_LEAST_BLOCKS = 16  # enough to keep the workers evenly busy
_LARGEST_BLOCK = 8
_TAPER = 3  # the last blocks are at most this part of what is left, so that the workers finish together
# Clients in lockstep share their products, so they gain from larger blocks, and so from a large cohort.
LEAST_FOR_LOCKSTEP, _LEAST_LOCKSTEP_BLOCKS, _LARGEST_LOCKSTEP_BLOCK = 32, 4, 32


class CohortTotals(msgspec.Struct, frozen=True):
    """The size and the total weight of a round's cohort."""

    size: int
    weight: float


class Block(msgspec.Struct, frozen=True):
    """Clients whose updates one worker sums, in this order."""

    task: Task
    clients: tuple[str, ...]
    faulty: frozenset[str]
    committed: int  # the last committed round; the clients' new states belong to the next
    counted: dict[str, int]  # for each client, the round of the state that it must have, or 0
    totals: CohortTotals | None = None
    lockstep: bool = False  # whether they may train together
    keep: int = 0  # how many of each client's states a rollback to come may need
    has_gone_back: bool = False

    def valid_up_to(self, client: str) -> int:
        """The round beyond which the client's stored states do not count. Format 1 may lack `counted`."""
        return self.counted[client] if self.has_gone_back else self.committed


class Backend(Protocol):
    """Computes blocks in parallel: the local pool of processes, or a Ray cluster."""

    def run(self, blocks: Sequence[Block], broadcasts: Mapping[int, Broadcast]) -> Iterator[Update]:
        """Yield the sum of each block, in order. Each is valid until the next is asked for."""
        ...


def into_blocks(
    tasks: Mapping[str, Task],
    presum: bool,
    last: Checkpoint,
    is_faulty: Callable[[str], bool],
    totals: CohortTotals | None,
    lockstep: bool = False,
) -> list[Block]:
    """Group the tasks into blocks. These depend on the cohort alone, so sums round alike on any machine."""
    groups = defaultdict(list)
    for client in sorted(tasks):
        groups[tasks[client].round].append(client)
    size, blocks = min(_LARGEST_BLOCK, max(1, len(tasks) // _LEAST_BLOCKS)) if presum else 1, []
    for _, clients in sorted(groups.items()):
        together = lockstep and presum and len(clients) >= LEAST_FOR_LOCKSTEP
        for start, end in pairwise(_even(len(clients)) if together else _tapered(len(clients), size)):
            members = tuple(clients[start:end])
            faulty = frozenset(filter(is_faulty, members))
            counted = {client: last.counted.get(client, 0) for client in members}
            blocks.append(Block(tasks[members[0]], members, faulty, last.round, counted, totals, together))
    return blocks


def _tapered(count: int, size: int) -> Iterator[int]:
    yield (at := 0)
    while at < count:
        yield (at := at + max(1, min(size, (count - at) // _TAPER)))


def _even(count: int) -> Iterator[int]:
    blocks = max(_LEAST_LOCKSTEP_BLOCKS, -(-count // _LARGEST_LOCKSTEP_BLOCK))
    return (at * count // blocks for at in range(blocks + 1))
