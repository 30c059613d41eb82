"""Sends an update to the server."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedort.client.connection import Connection
from fedort.codecs.packing import as_bytes
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.rounds.messages import Task, Update
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol


class Refused(Exception):
    """The server will not count the update, and the message says why."""


class Declined(InputError):
    """The server asks for something that this device has been told never to give."""


class Withheld(Exception):
    """The device cannot send this update. It reports the `failure`, and stays in the run."""

    def __init__(self, failure: pb.Failure, cause: Exception | str) -> None:
        super().__init__(str(cause))
        self.failure = failure


class Sender:
    """Sends one lease's update in the plain form: an upload, and then a report."""

    form = "plain"  # for the device's record
    must_repeat = False  # whether a second request for the same work must get the same update

    def __init__(self, connection: Connection, lease: pb.Lease, task: Task) -> None:
        self._connection, self._lease, self._task = connection, lease, task

    def check(self, update: Update) -> None:
        """Raise Withheld if a fresh update could not be sent, before anything of it is stored."""

    def account(self, update: Update) -> dict[str, Any]:
        """What `send` will send, for the device's record."""
        task = self._task
        line: dict[str, Any] = {
            "round": task.round,
            "kind": task.kind,
            "form": self.form,
            "scalars": update.scalars,
        }
        line |= {"vectors": list(update.vectors), "bytes": sum(array.nbytes for array in update.packed)}
        # These let an auditor see that a repeated round had the same weights, and got the same update.
        line |= {"weights": self._lease.weights.digest, "digest": _digest(update)} if task.is_private else {}
        line |= {} if update.statistics is None else {"values": len(update.statistics)}
        line |= {"example_clip": task.dp_sgd.norm} if task.dp_sgd else {}
        return line | ({"clip": task.clipping.norm, "noise": task.clipping.noise} if task.clipping else {})

    def send(self, update: Update) -> None:
        """Deliver the update, or raise Refused or Withheld."""
        self._deliver(as_bytes(update.packed), list(update.vectors), update.scalars, update.statistics)

    def _deliver(
        self,
        content: memoryview,
        vectors: list[str],
        scalars: Mapping[str, float],
        statistics: Array | None = None,
    ) -> None:
        lease = self._lease
        if len(content):
            self._connection.upload(lease.id, content, self._task.round)
        result = pb.Result(
            scalars=scalars,
            vectors=vectors,
            statistics=None if statistics is None else statistics.tolist(),
            upload=protocol.describe(content),
            manifest_sha256=lease.manifest_sha256,
        )
        if refusal := self._connection.report(pb.ReportRequest(lease_id=lease.id, result=result)).refusal:
            raise Refused(protocol.printable(refusal))


def _digest(update: Update) -> str:
    digest = protocol.VectorDigest()
    for array in update.packed:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
