"""The vectors that travel between the server and its clients. They follow from the traced algorithm."""

import msgspec
import numpy as np

from fedort.algorithms import release1
from fedort.codecs.packing import Packing
from fedort.config.experiment import Experiment
from fedort.config.settings import Compression, LocalSettings
from fedort.core.arrays import Array
from fedort.core.errors import InputError, shape_text
from fedort.rounds.messages import Broadcast, Checkpoint, State
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import IS_SET, Program, Traced
from fedort.strategies.recipe import Strategy


class Channels:
    """The names, sizes and encodings of what a client downloads and uploads. They hold for a whole run.

    `program` is that of the strategy's `algorithm`, if it has one. Any other, each client traces for itself.
    """

    def __init__(
        self,
        strategy: Strategy,
        split: ParameterSplit,
        experiment: Experiment,
        program: Program | None = None,
    ) -> None:
        self.strategy, self.split = strategy, split
        self.program = program or release1.program_for(strategy.local_rule, traced_local(experiment), split)
        self.traced = Traced(program.fingerprint, bool(program.of("kept"))) if program else None
        self.encoded_program = msgspec.msgpack.encode(program) if program else None
        compression, shared = experiment.compression, split.shared
        self.upload = upload_packing(compression.upload, split, self.program)
        self.download = Packing(
            Compression(kind=compression.download), {"weights": shared.size}, shared.trainable_size
        )
        self.download_bytes = self.download.nbytes + 4 * sum(v.size for v in self.program.of("server"))

    def broadcast(self, checkpoint: Checkpoint) -> Broadcast:
        """The vectors that clients start from after this checkpoint, before any compression."""
        shared, personal = self.split.apart(checkpoint.weights)
        vectors = {"weights": shared} | ({"personal": personal} if self.split.personal_names else {})
        return vectors | {
            key: v.astype(np.float32).ravel() for key, v in self.read_by_clients(checkpoint.state).items()
        }

    def read_by_clients(self, state: State) -> dict[str, Array]:
        """The parts of the server rule's state that the algorithm reads. Raises if one has a wrong shape."""
        found, readable = {}, state | {IS_SET + name: 1 for name in state}
        for variable in self.program.of("server"):
            value = np.asarray(readable.get(variable.name, 0))
            if value.shape not in ((), variable.shape):
                raise InputError(
                    f"the server rule's state[{variable.name!r}] has shape {shape_text(value.shape)}, and "
                    f"clients read it as {shape_text(variable.shape)}; give it its shape from round 1 on"
                )
            found[variable.key] = np.broadcast_to(value, variable.shape)
        return found


def traced_local(experiment: Experiment) -> LocalSettings:
    """`[local]` as an algorithm is traced with it. DP-SGD cuts its own batches into pieces."""
    local = experiment.local
    return (
        msgspec.structs.replace(local, micro_batch_size=None)
        if experiment.privacy.unit == "example"
        else local
    )


def upload_packing(compression: Compression, split: ParameterSplit, program: Program) -> Packing:
    """The layout of Δ and of all else that is sent. Only vectors are compressed."""
    sent = program.of("sent")
    sizes = {"delta": split.shared.size} | {variable.key: variable.size for variable in sent}
    return Packing(compression, sizes, split.shared.trainable_size, [v.key for v in sent if not v.is_vector])
