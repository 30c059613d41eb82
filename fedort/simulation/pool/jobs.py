"""What the pool and its processes say to each other. Large arrays stay in shared memory."""

import msgspec

from fedort.config.settings import Faulty, Schema
from fedort.engine.compute import Compute
from fedort.simulation.blocks import Block
from fedort.simulation.pool.memory import Place


class Setup(msgspec.Struct, frozen=True):
    bundle: bytes  # paths, which need not be text
    states: bytes
    compute: Compute
    fault: Faulty | None
    schema: Schema


class ClientData(msgspec.Struct, frozen=True, array_like=True):
    """One client's data: in shared memory, or for a virtual client in `content`."""

    source: str
    arrays: dict[str, Place]
    content: bytes | None = None
    streamed: Place | None = None  # the rows of `source` to read from disk, for what does not fit in memory


class Job(msgspec.Struct, frozen=True):
    """Perform a block, and leave the sum of its vectors in `sums`."""

    block: Block
    broadcast: dict[str, Place]
    shares: list[ClientData]
    sums: dict[str, Place]


class Ready(msgspec.Struct, frozen=True, tag=True):
    pass


class Done(msgspec.Struct, frozen=True, tag=True):
    scalars: dict[str, float]
    vectors: list[str]
    scale: float


class Diverged(msgspec.Struct, frozen=True, tag=True):
    client: str
    cause: str


class Failed(msgspec.Struct, frozen=True, tag=True):
    message: str
    bad_input: bool


Reply = Ready | Done | Diverged | Failed
