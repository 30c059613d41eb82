"""A device's check-in loop: it takes leases, does their tasks and sends the results."""

import logging
import math
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedort.client.bundle_checks import check_wanted
from fedort.client.connection import Connection, Outdated, bounded
from fedort.client.kept import KeptState
from fedort.client.local_data import LocalData
from fedort.client.membership import Membership
from fedort.client.programs import fetch_program
from fedort.client.sending import Declined, Refused, Sender, Withheld
from fedort.client.sent import SentUpdate
from fedort.client.state import StateFolder
from fedort.client.turns import Turns
from fedort.client.vectors import Vectors
from fedort.config.settings import Schema
from fedort.core.errors import DivergedError, FedortError, InputError
from fedort.data.partition.schemes import held_out_count
from fedort.data.schema.private_statistics import noisy_sums
from fedort.engine.compute import Compute
from fedort.engine.faults import EngineError
from fedort.engine.loop import Progress
from fedort.metrics.scorer import own_figures
from fedort.participant import Participant
from fedort.privacy.noise import secret_noise
from fedort.rounds.messages import Task, Update
from fedort.rounds.personal import ParameterSplit, with_own_weights
from fedort.store.bundle import Bundle
from fedort.store.export import export
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol

log = logging.getLogger(__name__)


class Session:
    """The loop for one bundle and schema. When the server changes either, the client starts another."""

    def __init__(
        self,
        client: str,
        connection: Connection,
        bundle: Bundle,
        schema: Schema,
        data: LocalData,
        folder: StateFolder,
        compute: Compute,
        model_path: Path | None,
        membership: Membership,
        max_bytes: int,
    ) -> None:
        self._membership, self._max_bytes = membership, max_bytes
        self._id, self._connection, self._control = client, connection, connection.control
        self._bundle, self._schema, self._data, self._folder = bundle, schema, data, folder
        self._kept, self._turns = (
            KeptState(folder.kept, client),
            Turns(folder.kept, membership.job.id, client),
        )
        self._manifest_digest = bundle.manifest.digest
        self._participant = Participant(bundle, compute, self._on_step)
        self._vectors = Vectors(connection)
        self._model_path = model_path
        self._model_kept: tuple[str, int] | None = None
        self._unwanted = threading.Event()
        self._round = self._steps = 0
        self._split: ParameterSplit | None = None  # as the last task had it
        self._loss: float | None = None  # under differential privacy, no update holds it
        # A restarted server, or a second attempt at a round, may ask for the same work again.
        self._last_work: tuple[object, Update] | None = None
        self._participant.on_batch = partial(self._control.advance, pb.STAGE_EVALUATING)
        self._sent: SentUpdate | None = None

    def run(self, request: pb.CheckInRequest) -> pb.End:
        """Check in and work until the run is over."""
        while True:
            request.participations, request.last_participation = (
                self._turns.past.count,
                self._turns.past.last_round,
            )
            if (end := self._answer(self._connection.check_in(request))) is not None:
                return end
            self._control.check_eligible()

    def _answer(self, reply: pb.CheckInReply) -> pb.End | None:
        if self._model_path and reply.HasField("newest"):
            with suppress(Outdated):
                self._keep_model(reply.newest, self._model_path)
        match reply.WhichOneof("answer"):
            case "lease":
                task = protocol.decode_task(reply.lease.task_json).for_client(self._id)
                beating = self._connection.heartbeats(task.version, reply.lease.heartbeat_seconds)
                try:
                    with beating as self._unwanted:
                        self._serve(reply.lease, task)
                except Outdated:
                    log.info("%s: round %d: the server has moved on", self._id, task.round)
            case "wait":
                if self._split and reply.wait.HasField("upcoming"):
                    with suppress(Outdated):
                        self._vectors.fetch_weights(reply.wait.upcoming, self._round + 1, self._split)
                self._control.pause(bounded(reply.wait.seconds, 0, 3600))
            case "end":
                if self._sent and not reply.end.error:
                    self._sent.forget()
                return reply.end
            case "bundle_changed":
                raise Outdated
            case _:
                raise InputError("the server gave an answer that this fedort does not know; upgrade it")
        return None

    def _serve(self, lease: pb.Lease, task: Task) -> None:
        """Do a lease's task and send the update, or report why that failed."""
        if lease.manifest_sha256 != self._manifest_digest:
            raise FedortError("the server's weights are for another manifest than the bundle that it sent")
        self._round = task.round
        try:
            self._membership.check_task(lease, task)
            self._turns.check(task)
            known = self._participant.program
            check_wanted(task.wanted, self._bundle)
            if task.algorithm and not (known and known.fingerprint == task.algorithm.fingerprint):
                self._participant.program = fetch_program(self._connection, lease, task, self._max_bytes)
            packing = self._participant.stages(task).packing
            sender = self._membership.terms.sender(self._connection, lease, task, packing)
            update = self._update_for(lease, task, sender)
            self._turns.take(task)
            self._membership.note_sent(sender.account(update))
            self._control.advance(pb.STAGE_UPLOADING)
            sender.send(update)
        except Refused as refusal:
            self._last_work = None
            log.warning("%s: round %d: the server refused the update: %s", self._id, task.round, refusal)
        except (DivergedError, Withheld) as error:  # the server decides whether the run goes on
            self._fail(lease, error.failure if isinstance(error, Withheld) else pb.FAILURE_DIVERGED)
            log.warning("%s: round %d: %s", self._id, task.round, error)
        except (InputError, EngineError) as error:
            self._fail(lease, pb.FAILURE_DECLINED if isinstance(error, Declined) else pb.FAILURE_UNSPECIFIED)
            raise type(error)(f"round {task.round}: {error}") from error.__cause__
        else:
            if task.kind == "train":
                how = (
                    "sent"
                    if task.dp_sgd
                    else "sent again"
                    if self._loss is None
                    else f"loss {self._loss:.4f}"
                )
                log.info("%s: round %d, %s", self._id, task.round, how)
                self._control.tell("reported", task.round, self._steps, self._steps, self._loss)

    def _update_for(self, lease: pb.Lease, task: Task, sender: Sender) -> Update:
        """The update for a task: the one already made for it, or else a new one."""
        request = (lease.run_id, lease.weights.digest, lease.counted_round, replace(task, attempt=0))
        if self._last_work is None or self._last_work[0] != request:
            self._last_work = None
            if task.draws_noise or (task.kind == "train" and sender.must_repeat):
                self._sent = SentUpdate(self._folder.kept, self._id, lease, task)
                if (update := self._sent.recall(self._participant.stages(task).packing.sizes)) is None:
                    self._sent.keep(update := self._work(lease, task, sender))
            else:
                update = self._work(lease, task, sender)
            if task.draws_noise:  # only once it is stored, or the refusal would tell of a draw that is redone
                sender.check(update)
            self._last_work = request, update
        return self._last_work[1]

    def _fail(self, lease: pb.Lease, failure: pb.Failure) -> None:
        with suppress(Outdated):
            self._connection.report(pb.ReportRequest(lease_id=lease.id, failure=failure))

    def _work(self, lease: pb.Lease, task: Task, sender: Sender) -> Update:
        """Download the weights, train or evaluate, and store the new state."""
        training, schema, signature = task.kind == "train", self._schema, self._bundle.signature
        if task.dp_sgd and schema.standardize == "site":
            raise Declined("under DP-SGD, standardizing by the site's own data would not be private")
        self._control.advance(pb.STAGE_READING)
        if task.kind == "measure":
            return self._measure(lease, task)
        data = (
            self._data.for_test(schema, signature)
            if task.scope == "test"
            else self._data.for_task(schema, signature, training)
        )
        self._control.advance(pb.STAGE_DOWNLOADING)
        state = self._kept.read(lease, task.version + 1) if task.keeps_state else {}
        if not self._split or self._split.personal_names != task.personal:
            self._split = ParameterSplit(self._bundle.manifest, task.personal)
        read = self._participant.stages(task).program.of("server") if training else []
        given = self._vectors.fetch(lease, task.round, self._split, state, read)
        charge = None
        if training:
            self._steps = task.local.step_count(
                trained := len(data) - held_out_count(len(data), task.holdout)
            )
            charge = self._membership.charge_for(lease, task, trained)
        self._control.advance(pb.STAGE_TRAINING if training else pb.STAGE_EVALUATING)
        with self._folder.watching_cache():  # here too, so that the server is not told of a failure
            update, state = self._participant.work(task, given, self._id, data, state)
        if not training and (examples := update.scalars["examples"]):
            figures = own_figures(self._bundle.index.prediction, task.wanted, update).items()
            shown = "  ".join(f"{name} {value:.4g}" for name, value in figures)
            log.info("%s: round %d, on its own %d examples: %s", self._id, task.round, examples, shown)
        if charge:
            charge.pay(self._id)
        if not task.draws_noise:
            sender.check(update)
        if training and task.keeps_state:  # durable before the update can count
            self._kept.write(lease, task.round, state)
        return update

    def _measure(self, lease: pb.Lease, task: Task) -> Update:
        schema, signature = self._schema, self._bundle.signature
        if not schema.awaits_statistics:
            raise InputError("the server asks for the sums of the features, and its schema needs none")
        if not task.moments:
            return Update((self._id,), {}, statistics=self._data.moments(schema, signature).as_sums())
        data = self._data.raw(schema, signature)
        sums = noisy_sums(data, schema, signature, task.moments, secret_noise, self._id)
        if charge := self._membership.charge_for(lease, task, len(data)):
            charge.pay(self._id)
        return Update((self._id,), {}, statistics=sums)

    def _keep_model(self, model: pb.Model, path: Path) -> None:
        """Export the server's newest model to `path`, for prediction on the device."""
        if self._model_kept == (model.run_id, model.round) or self._schema.awaits_statistics:
            return
        split = ParameterSplit(self._bundle.manifest, model.personal)
        state = self._kept.read(model, model.round + 1) if model.personal or model.counted_round else {}
        is_trained = model.round > 0 and ("personal" in state or not model.personal)
        is_this_runs = self._model_kept is not None and self._model_kept[0] == model.run_id
        if path.exists() and not is_trained and not (is_this_runs and model.round):
            return  # an untrained model must not replace a trained one
        given = self._vectors.fetch(model, model.round, split, state)
        personal = state.get("personal", given.get("personal", np.empty(0)))
        export(
            self._bundle,
            with_own_weights(split.together(given["weights"], personal), state),
            path,
            self._data.site_schema(self._schema, self._bundle.signature),
        )
        self._model_kept = model.run_id, model.round

    def _on_step(self, progress: Progress) -> None:
        if self._unwanted.is_set():
            raise Outdated
        self._loss = None if math.isnan(progress.loss) else progress.loss  # DP-SGD computes none
        self._control.check_eligible()
        self._control.tell("training", self._round, progress.steps, self._steps, self._loss)
