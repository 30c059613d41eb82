"""Secure aggregation of a closed round's cohort. Every method is an event, for the dispatcher's thread."""

import logging
import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from fedort.coordinator.effects import Effect, Revoke
from fedort.rounds.messages import Task, Update
from fedort.run.host import Host
from fedort.secure_aggregation.phases import Abort, Items, Phase
from fedort.secure_aggregation.unmasker import Unmasker
from fedort.server.leases import Lease
from fedort.wire import federation_pb2 as pb

log = logging.getLogger(__name__)


class _Attempt:
    def __init__(self, leases: dict[str, Lease], least: int) -> None:
        first = next(iter(leases.values()))
        assert first.task.masking and first.fixed_point
        self.leases, self.task, self.fixed_point = leases, first.task, first.fixed_point
        self.total_weight = sum(lease.counts["weight"] for lease in leases.values())
        keys = {client: lease.keys for client, lease in leases.items()}
        # A device that backed out once unmasking had begun would leave the round pinned to too few.
        minimums = {client: max(least, lease.min_cohort) for client, lease in leases.items()}
        self.unmasker = Unmasker(
            keys, first.task.masking, minimums, first.fixed_point.narrow, first.fixed_point.nbytes
        )
        self.deadline = math.inf

    def prompt(self) -> Revoke:
        """Give each lease that is still in its prompt, and end the others."""
        prompts = self.unmasker.prompts()
        for client, prompt in prompts.items():
            self.leases[client].prompt = pb.Prompt(
                phase=pb.Phase.Name(prompt.phase),
                seat=prompt.seat,
                clients=prompt.clients,
                items=prompt.items,
                total_weight=self.total_weight,
            )
        return Revoke(tuple(client for client in self.leases if client not in prompts))

    def finish(self) -> Update:
        unmasker = self.unmasker
        step = self.fixed_point.step(unmasker.graph.size, self.total_weight)
        vectors, measured = self.fixed_point.decode(unmasker.finish(), step)
        counts = Counter[str]()
        for client in unmasker.survivors:
            counts.update(self.leases[client].counts)
        traffic = {"bytes_up": unmasker.bytes_up, "bytes_down": unmasker.bytes_down}
        return Update(tuple(unmasker.survivors), {**counts, **measured, **traffic}, vectors, step)


class SecureSums:
    """A client's keys are its arrival. The later phases run once the round has closed."""

    def __init__(self, host: Host) -> None:
        self._coordinator, self._journal = host.coordinator, host.journal
        self._entrants: dict[str, Lease] = {}
        self._lost: set[str] = set()  # between the closing of the round and the first phase
        self._attempt: _Attempt | None = None

    @property
    def deadline(self) -> float:
        """When `advance` is next due."""
        if self._attempt is None:
            return -math.inf if self._coordinator.is_closed else math.inf
        return self._attempt.deadline if self._attempt.unmasker.awaited else -math.inf

    def enter(self, lease: Lease) -> list[Effect]:
        if lease.revoked:
            return []
        self._entrants[lease.client] = lease
        return self._coordinator.arrive(lease.task, lease.client)

    def take(self, lease: Lease, items: Items, refuse: Callable[[], object]) -> list[Effect]:
        if (unmasker := self._unmasker_of(lease)) and not unmasker.take(lease.client, items):
            refuse()
        return []

    def add(self, lease: Lease) -> list[Effect]:
        if unmasker := self._unmasker_of(lease):
            unmasker.add(lease.client, np.frombuffer(lease.upload.content(), np.uint8))
        lease.close()
        return []

    def lose(self, task: Task, client: str) -> None:
        if self._attempt and self._attempt.task == task:
            self._attempt.unmasker.lose(client)
        elif self._coordinator.owed.get(client) == task:
            self._lost.add(client)

    def advance(self, now: float) -> list[Effect]:
        """Begin the next phase, with whoever has answered the last."""
        coordinator, attempt = self._coordinator, self._attempt
        try:
            if attempt is None:
                leases, self._entrants = {client: self._entrants[client] for client in coordinator.owed}, {}
                attempt = self._attempt = _Attempt(leases, coordinator.least_survivors)
                while self._lost:
                    attempt.unmasker.lose(self._lost.pop())
            elif attempt.unmasker.phase is Phase.UNMASKING:
                update, self._attempt = attempt.finish(), None
                return coordinator.receive_survivors(attempt.task, update)
            else:
                attempt.unmasker.advance()
        except Abort as abort:
            log.warning(
                "round %d: secure aggregation failed: %s; trying again",
                coordinator.checkpoint.round + 1,
                abort,
            )
            self._attempt = None
            return coordinator.retry()
        if attempt.unmasker.phase is Phase.UNMASKING:
            self._journal.pin(attempt.unmasker.survivors)
            coordinator.pin(attempt.unmasker.survivors)
        attempt.deadline = now + coordinator.schedule.deadline
        return [attempt.prompt()]

    def _unmasker_of(self, lease: Lease) -> Unmasker | None:
        attempt = self._attempt
        return (
            attempt.unmasker
            if attempt and attempt.leases.get(lease.client) is lease and not lease.revoked
            else None
        )
