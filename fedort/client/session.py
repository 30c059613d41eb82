"""The check-in loop, for one bundle and schema."""

import logging
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedort.client.connection import Connection, Outdated, bounded
from fedort.client.control import Control
from fedort.client.local_data import LocalData
from fedort.client.vectors import Vectors
from fedort.core.errors import DivergedError, FedortError, InputError
from fedort.core.local_rules import ControlVariates
from fedort.core.messages import State, Task, Update
from fedort.core.settings import Schema
from fedort.core.split import Split
from fedort.data.partitions import held_out_count
from fedort.engine.compute import Compute
from fedort.engine.loop import Progress
from fedort.participant import Participant
from fedort.store.bundle import Bundle
from fedort.store.client_states import ClientStates
from fedort.store.export import export
from fedort.wire import federation_pb2 as pb
from fedort.wire import protocol

log = logging.getLogger(__name__)


class Session:
    def __init__(
        self,
        client: str,
        connection: Connection,
        control: Control,
        bundle: Bundle,
        schema: Schema,
        data: LocalData,
        states: ClientStates,
        compute: Compute,
        model_path: Path | None,
    ) -> None:
        self._id, self._connection, self._control = client, connection, control
        self._bundle, self._schema, self._data, self._states = bundle, schema, data, states
        self._manifest_digest = bundle.manifest.digest
        self._participant = Participant(bundle, compute, self._on_step)
        self._vectors = Vectors(connection)
        self._model_path = model_path
        self._model_kept: tuple[str, int] | None = None
        self._unwanted = threading.Event()
        self._round = self._steps = 0
        # A restarted server, or a second attempt at a round, may ask for the same work again.
        self._last_work: tuple[object, Update] | None = None

    def run(self, request: pb.CheckInRequest) -> None:
        """Until the run is complete."""
        while not self._answer(self._connection.check_in(request)):
            self._control.check_eligible()

    def _answer(self, reply: pb.CheckInReply) -> bool:
        if self._model_path and reply.HasField("newest"):
            with suppress(Outdated):
                self._keep_model(reply.newest, self._model_path)
        match reply.WhichOneof("answer"):
            case "lease":
                task = protocol.decode_task(reply.lease.task_json)
                beating = self._connection.heartbeats(task.version, reply.lease.heartbeat_seconds)
                try:
                    with beating as self._unwanted:
                        self._serve(reply.lease, task)
                except Outdated:
                    log.info("%s: round %d: the server has moved on", self._id, task.round)
            case "wait":
                self._control.pause(bounded(reply.wait.seconds, 0, 3600))
            case "end" if reply.end.error:
                raise FedortError(f"the server stopped the run: {protocol.printable(reply.end.error)}")
            case "end":
                log.info("%s: the run is complete", self._id)
                return True
            case _:
                raise Outdated
        return False

    def _serve(self, lease: pb.Lease, task: Task) -> None:
        if lease.manifest_sha256 != self._manifest_digest:
            raise FedortError("the server's weights are for another manifest than the bundle that it sent")
        self._round = task.round
        request = (lease.run_id, lease.weights.sha256, lease.counted_round, replace(task, attempt=0))
        if self._last_work is None or self._last_work[0] != request:
            self._last_work = None
            try:
                self._last_work = request, self._work(lease, task)
            except InputError as error:
                return self._fail(lease, task, error)
        update = self._last_work[1]
        if refusal := self._send(lease, update):
            self._last_work = None
            log.warning("%s: round %d: the server refused the update: %s", self._id, task.round, refusal)
        elif task.kind == "train":
            loss = update.scalars["loss"] / update.scalars["seen"]
            log.info("%s: round %d, loss %.4f", self._id, task.round, loss)
            self._control.tell("reported", task.round, self._steps, self._steps, loss)
        return None

    def _work(self, lease: pb.Lease, task: Task) -> Update:
        training = task.kind == "train"
        data = self._data.for_task(self._schema, self._bundle.signature, fresh=training)
        state = self._state(lease) if task.keeps_state else {}
        split = Split(self._bundle.manifest, task.personal)
        with_control = training and isinstance(task.rule, ControlVariates)
        given = self._vectors.fetch(
            lease, split, state, with_control, partial(self._control.note_download, task.round)
        )
        self._steps = task.local.step_count(len(data) - held_out_count(len(data), task.holdout))
        update, state = self._participant.work(task, given, self._id, data, state)
        if state:  # durable before the update can count
            self._states.write(f"{lease.run_id}/{self._id}", task.round, state, lease.counted_round)
        return update

    def _state(self, offer: pb.Lease | pb.Model) -> State:
        owner, number = f"{offer.run_id}/{self._id}", offer.counted_round
        if number and number not in self._states.rounds(owner):
            log.warning("%s: its state of round %d is not in %s", self._id, number, self._states.folder)
        return self._states.read(owner, number)

    def _fail(self, lease: pb.Lease, task: Task, error: InputError) -> None:
        failure = pb.FAILURE_DIVERGED if isinstance(error, DivergedError) else pb.FAILURE_UNSPECIFIED
        with suppress(Outdated):
            self._connection.report(pb.ReportRequest(lease_id=lease.id, failure=failure))
        if not isinstance(error, DivergedError):  # for that, the server decides whether the run goes on
            raise type(error)(f"round {task.round}: {error}") from error.__cause__
        log.warning("%s: round %d: %s", self._id, task.round, error)

    def _send(self, lease: pb.Lease, update: Update) -> str:
        vectors = list(update.vectors.values()) or [np.empty(0)]
        content = protocol.vector_bytes(vectors[0] if len(vectors) == 1 else np.concatenate(vectors))
        if size := len(content):
            self._connection.upload(
                lease.id, content, lambda sent: self._control.tell("uploading", self._round, sent, size)
            )
        result = pb.Result(
            scalars=update.scalars,
            vectors=list(update.vectors),
            upload=protocol.describe(content),
            manifest_sha256=lease.manifest_sha256,
        )
        return protocol.printable(
            self._connection.report(pb.ReportRequest(lease_id=lease.id, result=result)).refusal
        )

    def _keep_model(self, model: pb.Model, path: Path) -> None:
        if self._model_kept != (model.run_id, model.round) and not self._schema.awaits_statistics:
            split, state = Split(self._bundle.manifest, model.personal), self._state(model)
            given = self._vectors.fetch(
                model, split, state, False, partial(self._control.note_download, model.round)
            )
            personal = state.get("personal", given.get("personal", np.empty(0)))
            export(self._bundle, split.together(given["weights"], personal), path, self._schema)
            self._model_kept = model.run_id, model.round

    def _on_step(self, progress: Progress) -> None:
        if self._unwanted.is_set():
            raise Outdated
        self._control.check_eligible()
        self._control.tell("training", self._round, progress.steps, self._steps, progress.loss)
