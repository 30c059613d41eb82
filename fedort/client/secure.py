"""The device's adapter for secure aggregation: the only file of the client that knows about it."""

from contextlib import suppress

from fedort.client.connection import Connection, Outdated
from fedort.client.sending import Declined, Refused, Sender, Withheld
from fedort.codecs.packing import Packing
from fedort.core.errors import InputError
from fedort.rounds.messages import Task, Update
from fedort.secure_aggregation.exact_sums import encoding_for
from fedort.secure_aggregation.fixed_point import OutOfRange
from fedort.secure_aggregation.phases import Abort, Items, Phase, Prompt
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol
from fedort.wire.job import Job


class Terms:
    """The protection that a device insists on, whatever the server asks. `min_cohort` implies the other."""

    def __init__(self, secure_only: bool, min_cohort: int | None) -> None:
        if min_cohort is not None and min_cohort < 2:
            raise InputError(f"min_cohort is {min_cohort}, and a sum hides nothing below 2")
        self._secure_only, self._min_cohort = secure_only or bool(min_cohort), min_cohort or 2

    def check_job(self, job: Job) -> None:
        """Raise Declined if a server that states its terms would not mask."""
        if job.id and not job.secure_aggregation:
            self.allow_in_clear("an update" if job.kind == "train" else "scores")

    def allow_in_clear(self, what: str) -> None:
        """Raise Declined, unless the server may see this unmasked."""
        if self._secure_only:
            raise Declined(
                f"the server asks for {what} without secure aggregation, which this client requires"
            )

    def sender(self, connection: Connection, lease: pb.Lease, task: Task, packing: Packing) -> Sender:
        """The plain or the secure sender, as the task asks and these terms allow."""
        if task.masking:
            return _SecureSender(
                connection,
                lease,
                task,
                packing,
                max(self._min_cohort, task.shares.survivors if task.shares else 0),
            )
        if task.shares:
            raise Declined("the server asks for an update with only a share of the noise, and no masking")
        if task.kind == "measure" and not task.moments:
            raise InputError(
                "the server asks for the sums of the features in a task without secure aggregation"
            )
        self.allow_in_clear("an update" if task.kind == "train" else "scores")
        return Sender(connection, lease, task)


class _SecureSender(Sender):
    """Sends an update masked, so that the server learns only the cohort's sum."""

    form = "masked"
    must_repeat = True  # a repeated sum in which one update had changed would show the change

    def __init__(
        self, connection: Connection, lease: pb.Lease, task: Task, packing: Packing, min_cohort: int
    ) -> None:
        super().__init__(connection, lease, task)
        self._fixed_point = encoding_for(task, packing)
        self._min_cohort = min_cohort

    def check(self, update: Update) -> None:
        if self._task.kind == "evaluate" and not update.scalars["examples"]:
            raise Withheld(
                pb.FAILURE_DECLINED, "it has no examples to score, and zeros would hide no other site"
            )
        try:
            self._fixed_point.check(update)
        except OutOfRange as error:
            raise Withheld(pb.FAILURE_OUT_OF_RANGE, error) from None

    def send(self, update: Update) -> None:
        try:
            self._send_masked(update)
        except OutOfRange as error:
            raise Withheld(pb.FAILURE_OUT_OF_RANGE, error) from None
        except Abort as error:
            raise Withheld(pb.FAILURE_DECLINED, error) from None

    def _send_masked(self, update: Update) -> None:
        """Go through the phases with fresh keys, even if the update has been sent before."""
        from fedort.secure_aggregation.masker import Masker  # other clients need not import cryptography

        assert self._task.masking is not None
        masker, fixed_point = Masker(self._task.masking, self._min_cohort), self._fixed_point
        examples = int(update.scalars.get("examples", 0)) if self._task.kind == "train" else 0
        opening = self._exchange(
            pb.ExchangeRequest(keys=masker.keys, examples=examples, min_cohort=self._min_cohort)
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

    def _answer(self, phase: Phase, items: Items) -> Prompt:
        return _read(self._exchange(pb.ExchangeRequest(phase=pb.Phase.Name(phase), items=items)))

    def _exchange(self, request: pb.ExchangeRequest) -> pb.Prompt:
        """Send a phase's answer, and poll until the next phase opens."""
        while not (reply := self._call(request)).HasField("prompt"):
            self._connection.control.check_eligible()
            self._connection.control.advance(pb.STAGE_UPLOADING)  # the wait is not this device's doing
            request.ClearField("items")
        return reply.prompt

    def _call(self, request: pb.ExchangeRequest) -> pb.ExchangeReply:
        request.lease_id = self._lease.id
        if (reply := self._connection.exchange(request)).refusal:
            raise Refused(protocol.printable(reply.refusal))
        return reply


def _read(prompt: pb.Prompt) -> Prompt:
    return Prompt(prompt.phase, prompt.seat, prompt.clients, dict(prompt.items))
