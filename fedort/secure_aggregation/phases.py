"""What the two sides say to each other."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from fedort.secure_aggregation.graph import Graph
from fedort.secure_aggregation.shamir import SHARE_BYTES

Items = Mapping[int, bytes]  # by the seat that each is from, for or about

KEY_BYTES, TAG_BYTES = 32, 16
KEYS_BYTES = 3 * KEY_BYTES  # a public key for shares, one for masks, and the commitment to the seed
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES


class Phase(enum.IntEnum):
    """By what a device sends in it."""

    KEYS = 0
    SHARES = 1
    VECTOR = 2
    UNMASKING = 3


@dataclass(frozen=True)
class Prompt:
    """What opens a phase for one device: its neighbours' keys, their sealed shares, or which survived."""

    phase: int
    seat: int
    clients: int  # how many are still in
    items: Items


class Abort(Exception):
    """The attempt cannot go on, for one device or for all. The message says why."""


def traffic(graph: Graph) -> tuple[int, int]:
    """The bytes of keys and shares that each device sends and receives, when none drops out."""
    up = KEYS_BYTES + graph.degree * SEALED_BYTES + (graph.degree + 1) * SHARE_BYTES
    return up, graph.degree * (2 * KEY_BYTES + SEALED_BYTES)
