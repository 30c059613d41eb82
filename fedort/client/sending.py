"""Handing an update to the server, in the clear or under secure aggregation."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from fedort.client.connection import Connection, Outdated
from fedort.client.control import Control
from fedort.codecs.fixed_point import FixedPoint
from fedort.codecs.packing import as_bytes
from fedort.core.errors import InputError
from fedort.rounds.messages import Task, Update
from fedort.secure_aggregation.phases import Abort, Items, Phase, Prompt
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol


class Refused(Exception):
    """The server will not count the update, and the message says why."""


class Declined(InputError):
    """The server asks for something that this device has been told never to give."""


@dataclass(frozen=True)
class Terms:
    """What a device insists on, whatever the server asks."""

    secure_only: bool = False
    min_cohort: int = 2

    def check(self, is_secure: bool, asked_for: str) -> None:
        if self.secure_only and not is_secure:
            raise Declined(
                f"the server asks for {asked_for} without secure aggregation, which this client requires"
            )


class Sender:
    """For one lease."""

    def __init__(self, connection: Connection, control: Control, lease: pb.Lease, task: Task) -> None:
        self._connection, self._control, self._lease, self._task = connection, control, lease, task

    def send(self, update: Update) -> None:
        self._deliver(as_bytes(update.packed), list(update.vectors), update.scalars)

    def send_masked(self, update: Update, fixed_point: FixedPoint, min_cohort: int) -> None:
        """With fresh keys, even if the update has been sent before. Abort, if it would not be well hidden."""
        from fedort.secure_aggregation.masker import Masker  # other clients are spared the library

        assert self._task.masking is not None
        masker, examples = Masker(self._task.masking, min_cohort), int(update.scalars.get("examples", 0))
        opening = self._exchange(
            pb.ExchangeRequest(keys=masker.keys, examples=examples, min_cohort=min_cohort)
        )
        if not update.scale <= opening.total_weight < 2**53:
            raise Abort("the server's total weight leaves no room for this update")
        prompt = self._answer(Phase.SHARES, masker.share(_read(opening)))
        content = fixed_point.encode(update, fixed_point.step(opening.clients, opening.total_weight))
        masker.mask(prompt, content, fixed_point.narrow)
        self._deliver(content.data, list(update.vectors), {})
        with suppress(Outdated):  # the server goes on as soon as it has enough shares
            shares = masker.reveal(self._answer(Phase.VECTOR, {}))
            self._call(pb.ExchangeRequest(phase=pb.PHASE_UNMASKING, items=shares))

    def fail(self, failure: pb.Failure) -> None:
        with suppress(Outdated):
            self._connection.report(pb.ReportRequest(lease_id=self._lease.id, failure=failure))

    def _deliver(self, content: memoryview, vectors: list[str], scalars: Mapping[str, float]) -> None:
        lease, number = self._lease, self._task.round
        if size := len(content):
            self._connection.upload(
                lease.id, content, lambda sent: self._control.tell("uploading", number, sent, size)
            )
        result = pb.Result(
            scalars=scalars,
            vectors=vectors,
            upload=protocol.describe(content),
            manifest_sha256=lease.manifest_sha256,
        )
        if refusal := self._connection.report(pb.ReportRequest(lease_id=lease.id, result=result)).refusal:
            raise Refused(protocol.printable(refusal))

    def _answer(self, phase: Phase, items: Items) -> Prompt:
        return _read(self._exchange(pb.ExchangeRequest(phase=pb.Phase.Name(phase), items=items)))

    def _exchange(self, request: pb.ExchangeRequest) -> pb.Prompt:
        while not (reply := self._call(request)).HasField("prompt"):
            self._control.check_eligible()
            request.ClearField("items")
        return reply.prompt

    def _call(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        request.lease_id = self._lease.id
        if (reply := self._connection.exchange(request)).refusal:
            raise Refused(protocol.printable(reply.refusal))
        return reply


def _read(prompt: pb.Prompt) -> Prompt:
    return Prompt(prompt.phase, prompt.seat, prompt.clients, dict(prompt.items))
