"""The messages between the pool and its worker processes. Large arrays stay in shared memory."""

import msgspec

from fedort.config.settings import Faulty, Schema, TextFormat
from fedort.engine.compute import Compute
from fedort.simulation.blocks import Block
from fedort.simulation.pool.memory import Place


class Setup(msgspec.Struct, frozen=True):
    """The first message to a worker: what holds for the whole run."""

    bundle: bytes  # paths, which need not be text
    states: bytes
    memory_size: int
    compute: Compute
    fault: Faulty | None
    schema: Schema
    program: bytes | None
    text_format: TextFormat


class ClientData(msgspec.Struct, frozen=True, array_like=True):
    """One client's data: in shared memory, or for a virtual client as `Readings` in `content`."""

    source: str
    arrays: dict[str, Place]
    content: bytes | None = None
    streamed: Place | None = None  # the rows of `source` to read from disk, for what does not fit in memory


class Job(msgspec.Struct, frozen=True):
    """A request to compute a block, and to leave the sum of its vectors in `sums`."""

    block: Block
    broadcast: dict[str, Place]
    shares: list[ClientData]
    sums: dict[str, Place]


class Done(msgspec.Struct, frozen=True, tag=True):
    """A job's result. Its vectors are in the job's `sums`."""

    scalars: dict[str, float]
    vectors: list[str]
    scale: float
    statistics: bytes | None


class Failed(msgspec.Struct, frozen=True, tag=True):
    """A job raised an error."""

    message: str
    bad_input: bool
    divergence: str | None  # a DivergedError's cause


Reply = Done | Failed | None  # None says that the worker has started
