"""What a client does to its vectors between training and sending: clip, add noise, and compress."""

from collections.abc import Mapping

import numpy as np

from fedort.codecs.forms import Parts
from fedort.core.arrays import Array
from fedort.core.randomness import derive
from fedort.privacy.clipping import shrinkage, shrinkage_from
from fedort.privacy.noise import Noise
from fedort.privacy.shares import with_share
from fedort.rounds.messages import Clipping, State, Task, Update
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program
from fedort.strategies.channels import upload_packing


class Stages:
    """Applies a task's error feedback, clipping, local noise and compression, in that order."""

    def __init__(self, task: Task, split: ParameterSplit, program: Program) -> None:
        self.task, self.program, self._changes = task, program, split.shared.trainable_size
        self.packing = upload_packing(task.compression, split, program)

    def outgoing(
        self, client: str, vectors: Mapping[str, Array], scalars: dict[str, float], state: State, noise: Noise
    ) -> tuple[Update, State]:
        """The update as the server will decode it, and the residual to keep. It alters `vectors`."""
        task, delta, kept = self.task, vectors["delta"], State()
        if task.compression.error_feedback and "residual" in state:
            delta[: self._changes] += state["residual"]
        if task.clipping:
            scalars = scalars | self._privatize(client, vectors, task.clipping, noise)
        is_exact = self.packing.is_exact
        packed, decoded = (
            ([*vectors.values()], dict(vectors)) if is_exact else self._compress(client, vectors)
        )
        if task.compression.error_feedback:
            kept["residual"] = (delta - decoded["delta"])[: self._changes]
        scalars = scalars | {"bytes_up": self.packing.nbytes}
        return Update((client,), scalars, decoded, scalars["weight"], tuple(packed)), kept

    @property
    def only_scales(self) -> bool:
        """Whether what goes out is a multiple of the client's vectors."""
        return self.packing.is_exact and not (self.task.draws_noise or self.task.shares)

    def as_factor(self, scalars: dict[str, float], length: float) -> tuple[dict[str, float], float]:
        """If so, what `outgoing` makes of vectors of this length: the scalars, and that multiple."""
        clipping = self.task.clipping
        factor = float(shrinkage_from(length, clipping.norm)) if clipping else 1
        unclipped = {"unclipped": 0.5 if factor == 1 else -0.5} if clipping and clipping.adaptive else {}
        return scalars | unclipped | {"bytes_up": self.packing.nbytes}, factor * scalars["weight"]

    def _privatize(
        self, client: str, vectors: Mapping[str, Array], clipping: Clipping, noise: Noise
    ) -> dict[str, float]:
        """Clip all that is sent as one vector, so that one ε covers it, and add any local noise."""
        shares, factor = self.task.shares, shrinkage(vectors.values(), clipping.norm)

        def add_noise(values: Array, deviation: float, name: str) -> None:
            labels = name, self.task.round, client
            if shares:
                values[...] = with_share(values, deviation, shares.grid, noise, *labels)
            elif deviation:
                values += deviation * noise(len(values), *labels)

        for name, vector in vectors.items():
            vector *= factor
            add_noise(vector, clipping.noise, name)
        add_noise(unclipped := np.array([0.5 if factor == 1 else -0.5]), clipping.count_noise, "count")
        return {"unclipped": float(unclipped[0])} if clipping.adaptive else {}

    def _compress(self, client: str, vectors: Mapping[str, Array]) -> tuple[Parts, dict[str, Array]]:
        task, packing, clipping = self.task, self.packing, self.task.clipping
        encoded = {
            name: packing.encode(name, vector, derive(task.seed, "rounding", task.round, client, name))
            for name, vector in vectors.items()
        }
        decoded = {name: packing.decode(name, parts) for name, parts in encoded.items()}
        if clipping and not clipping.noise and (factor := shrinkage(decoded.values(), clipping.norm)) < 1:
            for name, parts in encoded.items():  # rounding has taken them past the norm again
                parts[0], parts[-1] = np.multiply(parts[0], factor), np.multiply(parts[-1], factor)
                decoded[name] = packing.decode(name, parts)
        return [part for parts in encoded.values() for part in parts], decoded
