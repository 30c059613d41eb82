"""Computes a block of clients, for either backend."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Protocol

import msgspec
import numpy as np

from fedort.aggregation.sums import Sum
from fedort.config.settings import Faulty
from fedort.core.arrays import Array
from fedort.core.errors import DivergedError, diverged
from fedort.data.dataset import Dataset
from fedort.engine.compute import Compute
from fedort.engine.lockstep.lockstep import Lockstep
from fedort.participant import Participant
from fedort.privacy.noise import SeededNoise
from fedort.rounds.local_rules import STEPS
from fedort.rounds.messages import Broadcast, State, Task, Update
from fedort.rounds.personal import ParameterSplit
from fedort.rounds.program import Program
from fedort.simulation.blocks import Block
from fedort.simulation.faults import corrupt_data, corrupt_delta
from fedort.simulation.lockstep import Together
from fedort.simulation.secure import make_collector
from fedort.store.bundle import Bundle


class States(Protocol):
    """Where a worker reads and writes its clients' states."""

    def read(self, client: str, valid_up_to: int, counted: int) -> State: ...

    def write(self, client: str, number: int, state: State, valid_up_to: int, keep: int) -> None: ...


class Worker:
    """Trains simulated clients on one thread: in lockstep, or one after another with one participant."""

    def __init__(self, bundle: Bundle, compute: Compute, fault: Faulty | None, program: bytes | None) -> None:
        self._bundle = bundle
        self.participant = Participant(bundle, compute)
        self.participant.program = msgspec.msgpack.decode(program, type=Program) if program else None
        self._fault, self._compute = fault, compute
        self._lockstep: Lockstep | None = None

    def load(self, task: Task) -> None:
        """Load all that the run's blocks may need, so that the bundle's files can be removed."""
        self.participant.load(task)
        with suppress(Exception):  # then no block asks for it
            self._lockstep = Lockstep(self._bundle, self.participant.stages(task).program, self._compute)

    def perform(
        self,
        block: Block,
        given: Broadcast,
        datasets: Iterable[Dataset],
        states: States,
        buffers: Mapping[str, Array] | None = None,
    ) -> Update:
        """Do the task for each of the block's clients, store their states, and sum their updates."""
        task, packing = block.task, self.participant.stages(block.task).packing
        collector = make_collector(task, packing)
        total = Sum(buffers or {name: np.empty(n, collector.sum_type) for name, n in packing.sizes.items()})
        self.participant.noise = SeededNoise(task.seed)
        faults = dict.fromkeys(block.faulty, self._fault) if task.kind == "train" else {}
        pending = {
            client: corrupt_data(fault, data, self._bundle.signature)
            if (fault := faults.get(client))
            else data
            for client, data in zip(block.clients, datasets, strict=True)
        }
        together = self._train_together(block, given, pending, total) if block.lockstep else None
        for client, data in pending.items():
            valid = block.valid_up_to(client)
            state = states.read(client, valid, block.counted[client]) if task.keeps_state else {}
            fault, fitted = faults.get(client), together.fitted(client) if together else None
            try:
                update, state = self.participant.work(task, given, client, data, state, fitted)
            except DivergedError as error:
                if task.kind == "train":
                    raise diverged(block.committed + 1, f"on client {client}", error.cause) from None
                update, state = Update((client,), {}), {}  # as on a server, the evaluation goes on
            collector.check(update)
            if fault:
                trainable = ParameterSplit(self._bundle.manifest, task.personal).trainable
                steps = update.scalars.get(STEPS, update.scale) / update.scale
                corrupt_delta(fault, update.vectors["delta"][trainable], task, client, steps)
            update = collector.receive(update, block.totals, is_faulty=fault is not None)
            if task.keeps_state and task.kind == "train":
                states.write(client, block.committed + 1, state, valid, block.keep)
            with np.errstate(over="ignore", invalid="ignore"):  # the coordinator looks for what is not finite
                total.add(update)
        return total.result()

    def _train_together(
        self, block: Block, given: Broadcast, pending: dict[str, Dataset], total: Sum
    ) -> Together | None:
        """Train in lockstep. If only their sum is needed, add it, and take those clients out of `pending`."""
        stages = self.participant.stages(block.task)
        self._lockstep = self._lockstep or Lockstep(self._bundle, stages.program, self._compute)
        try:
            together = Together(self._lockstep, stages, given["weights"], pending)
            if block.faulty or not (
                stages.only_scales and make_collector(block.task, stages.packing).takes_sums
            ):
                return together
            updates = together.summed()
        except Exception:  # each client then trains alone, which says what went wrong, and for whom
            return None
        for update in updates:
            total.add(update)
        for client in together.clients:
            del pending[client]
        return None
