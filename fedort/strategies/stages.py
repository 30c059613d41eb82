"""What a client does to its vectors between training and sending: clip, add noise, and compress."""

from collections.abc import Mapping

import numpy as np

from fedort.codecs.forms import Parts
from fedort.codecs.packing import Packing
from fedort.core.arrays import Array
from fedort.core.randomness import derive
from fedort.privacy.clipping import norm_of, shrinkage
from fedort.privacy.noise import Noise
from fedort.rounds.messages import Clipping, State, Task, Update
from fedort.rounds.personal import ParameterSplit


class Stages:
    """Applies a task's error feedback, clipping, local noise and compression, in that order."""

    def __init__(self, task: Task, split: ParameterSplit) -> None:
        self.task, self._changes = task, split.shared.trainable_size
        self.packing = Packing(task.compression, split.update_sizes(task.rule), self._changes)

    def outgoing(
        self, client: str, vectors: Mapping[str, Array], scalars: dict[str, float], state: State, noise: Noise
    ) -> tuple[Update, State]:
        """The update as the server will decode it, and the residual to keep. It alters `vectors`."""
        task, delta, kept = self.task, vectors["delta"], State()
        if task.compression.error_feedback and "residual" in state:
            delta[: self._changes] += state["residual"]
        if task.clipping:
            scalars = scalars | self._privatize(client, delta, task.clipping, noise)
        packed, decoded = Parts(), dict(vectors)
        for name, vector in vectors.items():
            if self.packing.is_exact:
                packed.append(vector)
            else:
                parts, decoded[name] = self._compress(client, name, vector)
                packed += parts
        if task.compression.error_feedback:
            kept["residual"] = (delta - decoded["delta"])[: self._changes]
        scalars = scalars | {"bytes_up": self.packing.nbytes}
        return Update((client,), scalars, decoded, scalars["weight"], tuple(packed)), kept

    def _privatize(self, client: str, delta: Array, clipping: Clipping, noise: Noise) -> dict[str, float]:
        labels, unclipped = (self.task.round, client), 0.5 if norm_of(delta) <= clipping.norm else -0.5
        delta *= shrinkage(delta, clipping.norm)
        if clipping.noise:
            delta += clipping.noise * noise(len(delta), "delta", *labels)
            unclipped += clipping.count_noise * float(noise(1, "count", *labels)[0])
        return {"unclipped": unclipped} if clipping.adaptive else {}

    def _compress(self, client: str, name: str, vector: Array) -> tuple[Parts, Array]:
        task, packing = self.task, self.packing
        parts = packing.encode(vector, derive(task.seed, "rounding", task.round, client, name))
        decoded = packing.decode(parts)
        if (
            task.clipping
            and not task.clipping.noise
            and (factor := shrinkage(decoded, task.clipping.norm)) < 1
        ):
            parts[0] = np.multiply(parts[0], factor)  # rounding has taken it past the norm again
            decoded = packing.decode(parts)
        return parts, decoded
