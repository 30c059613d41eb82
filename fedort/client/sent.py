"""Stores the last private update that a device sent, so that it never sends a different one for that task.

Fresh local noise would average out. A hidden sum, repeated with one update changed, would show the change.
"""

import hashlib
from collections.abc import Iterable

import msgspec
import numpy as np

from fedort.client.sending import Declined
from fedort.codecs.packing import as_bytes
from fedort.config.settings import UNCOMPRESSED
from fedort.rounds.messages import State, Task, Update
from fedort.store.client_states import ClientStates
from fedort.store.documents import read_document, write_document
from fedort.store.tensors import FORMAT
from fedort.wire import federation_pb2 as pb


class _Receipt(msgspec.Struct):
    """The last round for which the device drew local noise. It shows when a stored update has been lost."""

    round: int
    format: int = FORMAT


class SentUpdate:
    """An update that is stored before it is sent, so that a restarted device sends the same one again."""

    def __init__(self, states: ClientStates, client: str, lease: pb.Lease, task: Task) -> None:
        self._states, self._client, self._task = states, client, task
        self._owner = f"{lease.run_id}/{client}/sent"
        self._receipt = states.home(self._owner).with_suffix(".json")
        self._is_noisy = task.draws_noise
        later = task.algorithm, task.shares, task.dp_sgd, task.moments  # keys that release 1's digests lack
        form = task.rule, task.weighted, task.clipping, task.compression, *filter(None, later)
        asked = msgspec.json.encode([lease.weights.digest, task.round, *form])
        self._asked = np.frombuffer(hashlib.sha256(asked).digest(), np.uint8)

    def recall(self, names: Iterable[str]) -> Update | None:
        """The stored update for this task, if any. Raises Declined if the round's noise is used up."""
        kept = self._states.read(self._owner, self._task.round)
        if not np.array_equal(kept.get("asked", ()), self._asked):
            self._refuse_a_second_draw()
            return None
        self._write_receipt()
        scalars = msgspec.json.decode(kept["scalars"].tobytes())
        if "statistics" in kept:
            return Update((self._client,), scalars, statistics=kept["statistics"])
        vectors: State = {name: kept[name] for name in names}
        packed = (kept["packed"],) if "packed" in kept else tuple(vectors.values())
        return Update((self._client,), scalars, vectors, scalars["weight"], packed)

    def keep(self, update: Update) -> None:
        kept = {"asked": self._asked, "scalars": np.frombuffer(msgspec.json.encode(update.scalars), np.uint8)}
        if update.statistics is not None:
            kept["statistics"] = update.statistics
        elif self._task.compression != UNCOMPRESSED:
            kept["packed"] = np.frombuffer(as_bytes(update.packed), np.uint8)
        self._states.write(self._owner, self._task.round, kept | update.vectors, valid_up_to=0)
        self._write_receipt()

    def forget(self) -> None:
        self._states.remove(self._owner)

    def _write_receipt(self) -> None:
        if self._is_noisy and self._task.round > self._receipted():
            write_document(self._receipt, _Receipt(self._task.round))

    def _receipted(self) -> int:
        exists = self._receipt.exists()
        return read_document(self._receipt, _Receipt, FORMAT, "client state").round if exists else -1

    def _refuse_a_second_draw(self) -> None:
        if not self._is_noisy:
            return
        if (drawn := max([self._receipted(), *self._states.rounds(self._owner)])) >= self._task.round:
            raise Declined(
                f"this device has already drawn its noise for round {drawn}, and another draw would spend "
                f"more than the run's ε. Either {self._states.path(self._owner, drawn)} is lost, or the "
                "server has other settings or an older copy of its run. Undo that, or have its operator run "
                f"fedort steer --write-off {drawn}"
            )
