"""The vectors that travel between the server and its clients under a strategy."""

import numpy as np

from fedort.codecs.packing import Packing
from fedort.config.experiment import Experiment
from fedort.config.settings import Compression
from fedort.rounds.messages import Broadcast, Checkpoint
from fedort.rounds.personal import ParameterSplit
from fedort.strategies.recipe import Strategy

CONTROL = "fedort/control"  # SCAFFOLD's c, kept in a checkpoint beside the server rule's own state


class Channels:
    """The names, sizes and encodings of what a client downloads and uploads. They hold for a whole run."""

    def __init__(self, strategy: Strategy, split: ParameterSplit, experiment: Experiment) -> None:
        self.strategy, self.split = strategy, split
        compression, changes = experiment.compression, split.shared.trainable_size
        self.upload = Packing(compression.upload, split.update_sizes(strategy.local_rule), changes)
        self.download = Packing(
            Compression(kind=compression.download), {"weights": split.shared.size}, changes
        )
        self.download_bytes = self.download.nbytes + 4 * self.upload.sizes.get("control", 0)

    def broadcast(self, checkpoint: Checkpoint) -> Broadcast:
        """The vectors that clients start from after this checkpoint, before any compression."""
        shared, personal = self.split.apart(checkpoint.weights)
        vectors = {"weights": shared} | ({"personal": personal} if self.split.personal_names else {})
        if (size := self.upload.sizes.get("control")) is not None:
            vectors["control"] = checkpoint.state.get(CONTROL, np.zeros(size)).astype(np.float32)
        return vectors
