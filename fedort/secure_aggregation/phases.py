"""The phases of the protocol, and the messages and sizes that both sides share."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from fedort.secure_aggregation.graph import NeighbourGraph
from fedort.secure_aggregation.shamir import SHARE_BYTES

Items = Mapping[int, bytes]  # by the seat that each is from, for or about

KEY_BYTES, TAG_BYTES = 32, 16
KEYS_BYTES = 3 * KEY_BYTES  # a public key for shares, one for masks, and the commitment to the seed
SEALED_BYTES = 2 * SHARE_BYTES + TAG_BYTES


class Phase(enum.IntEnum):
    """The phases in order, each named for what a device sends in it."""

    KEYS = 0
    SHARES = 1
    VECTOR = 2
    UNMASKING = 3


@dataclass(frozen=True)
class Prompt:
    """The server's message that opens a phase: a device's neighbours' keys, shares, or survival."""

    phase: int
    seat: int
    clients: int  # how many are still in
    items: Items


class Abort(Exception):
    """The attempt cannot go on, for one device or for all. The message says why."""


def traffic(graph: NeighbourGraph) -> tuple[int, int]:
    """The bytes of keys and shares that each device sends and receives, when none drops out."""
    up = KEYS_BYTES + graph.degree * SEALED_BYTES + (graph.degree + 1) * SHARE_BYTES
    return up, graph.degree * (2 * KEY_BYTES + SEALED_BYTES)
