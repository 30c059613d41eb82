"""The last update that a device added its own noise to. Fresh noise on the same round would average out."""

import hashlib

import msgspec
import numpy as np

from fedort.codecs.packing import as_bytes
from fedort.core.messages import Task, Update
from fedort.store.client_states import ClientStates
from fedort.wire import federation_pb2 as pb


class NoisedUpdate:
    """It is durable before it is sent, so a restarted device gives the same one again."""

    def __init__(self, states: ClientStates, client: str, lease: pb.Lease, task: Task) -> None:
        self._states, self._client, self._round = states, client, task.round
        self._owner = f"{lease.run_id}/{client}/noised"
        asked = msgspec.json.encode([lease.weights.sha256, task.round, task.clipping, task.compression])
        self._asked = np.frombuffer(hashlib.sha256(asked).digest(), np.uint8)

    def recall(self) -> Update | None:
        kept = self._states.read(self._owner, self._round)
        if not np.array_equal(kept.get("asked", ()), self._asked):
            return None
        scalars = msgspec.json.decode(kept["scalars"].tobytes())
        return Update((self._client,), scalars, {"delta": kept["delta"]}, packed=(kept["packed"],))

    def keep(self, update: Update) -> None:
        kept = {
            "asked": self._asked,
            "scalars": np.frombuffer(msgspec.json.encode(update.scalars), np.uint8),
            "delta": update.vectors["delta"],
            "packed": np.frombuffer(as_bytes(update.packed), np.uint8),
        }
        self._states.write(self._owner, self._round, kept, valid_up_to=0)
