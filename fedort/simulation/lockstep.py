"""Decides whether a simulation's clients train in lockstep, and trains a block's clients that way."""

import logging
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedort.core.arrays import Array, Weights
from fedort.core.errors import DivergedError
from fedort.data.dataset import Dataset
from fedort.data.partition.population import Population
from fedort.data.partition.schemes import hold_out
from fedort.engine.compute import Compute
from fedort.engine.loading import load_module
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.lockstep.lockstep import Lockstep
from fedort.engine.lockstep.round import Member, Round
from fedort.engine.loop import fit
from fedort.engine.probing import made_up
from fedort.engine.runtime import gist
from fedort.participant import Fitted, training_seed
from fedort.rounds.messages import Task, Update
from fedort.rounds.program import Program
from fedort.store.bundle import Bundle
from fedort.strategies.stages import Stages

log = logging.getLogger(__name__)

_LOOKED_AT = 5  # clients, to see whether the population's are small
_TOLERANCE = 1e-3  # of the length of Δ
_ROUNDING = 1e-6  # of the length of the weights, of which a client's own Δ is a difference


def suits(bundle: Bundle, program: Program, compute: Compute, task: Task, population: Population) -> bool:
    """Whether lockstep covers this run, would be quicker for a typical client, and passes its check."""
    try:
        if task.personal or task.dp_sgd or compute.gpu is not None:
            raise Unsupported("clients have personal parameters, DP-SGD or a GPU")
        lockstep, clients = Lockstep(bundle, program, compute), population.clients
        some = [clients[at * len(clients) // _LOOKED_AT] for at in range(_LOOKED_AT)]
        gains = [lockstep.pays(population.data_of(c), task.for_client(c).local) for c in some]
        if 2 * sum(gains) < len(gains):
            raise Unsupported("the clients are too large to gain")
        _check(lockstep, compute, task)
    except Exception as error:  # ORT's errors share no narrower base, and the clients can always train alone
        log.debug("clients train one at a time: %s", gist(error))
        return False
    return True


def _check(lockstep: Lockstep, compute: Compute, task: Task) -> None:
    """Compare two made-up clients of unequal sizes with their training alone."""
    bundle, local = (
        lockstep.bundle,
        replace(task.local, lr=0.05, batch_size=3, epochs=1, steps=None, clients=None),
    )
    start, program, size = bundle.initial_weights(), lockstep.program, bundle.manifest.trainable_size
    clients = [Member(made_up(bundle, count), local, count) for count in (8, 6)]
    together = Round(lockstep, start, 1, clients)
    results = [together.total(factors) for factors in np.eye(len(clients))]
    module = load_module(bundle, program, compute)
    for (data, _, seed), result in zip(clients, results, strict=True):
        module.set_weights(start)
        module.reset([(variable, start) for variable in program.of("received")])
        module.set_scalars(round=1)
        fit(module, data, local, seed)
        alone, assigned = module.get_weights(), program.of("delta")
        alone[:size] = module.read(assigned[0]) if assigned else alone[:size] - start[:size]
        allowed = _TOLERANCE * np.linalg.norm(alone[:size]) + _ROUNDING * np.linalg.norm(alone + start)
        if not np.linalg.norm(result - alone) <= allowed:
            raise Unsupported("lockstep gives another result on made-up data")


class Together:
    """The clients of a block that gain by lockstep, trained. If that raises, training alone will say why."""

    def __init__(
        self, lockstep: Lockstep, stages: Stages, weights: Weights, data: Mapping[str, Dataset]
    ) -> None:
        task, self._stages = stages.task, stages
        members = {
            client: Member(
                hold_out(own, task.holdout, task.seed, client)[0],
                task.for_client(client).local,
                training_seed(task, client),
            )
            for client, own in data.items()
        }
        seen = {
            c: local.examples_seen(len(own))
            for c, (own, local, _) in members.items()
            if lockstep.pays(own, local)
        }
        if len(seen) < 2:
            raise Unsupported("too few clients would gain")
        # With the longest first, those that are still training are neighbours.
        self.clients = sorted(seen, key=lambda client: -seen[client])
        self._sizes = [len(members[client].data) for client in self.clients]
        self._round = Round(lockstep, weights, task.round, [members[client] for client in self.clients])
        self._losses = (_require_finite(self._round.losses) * [seen[c] for c in self.clients]).tolist()

    def fitted(self, client: str) -> Fitted | None:
        """One client's result, unless it has to train alone."""
        if client not in self.clients:
            return None
        delta = self._round.total(np.eye(len(self.clients))[at := self.clients.index(client)])
        return ({"delta": delta}, self._losses[at], {}) if np.isfinite(delta.sum()) else None

    def summed(self) -> list[Update]:
        """Each client's scalars, and then the sum of their vectors, none of which is formed on its own."""
        task, updates, factors = self._stages.task, [], []
        norms = self._round.norms().tolist() if task.clipping else [0.0] * len(self.clients)
        for client, size, loss, norm in zip(self.clients, self._sizes, self._losses, norms, strict=True):
            scalars, factor = self._stages.as_factor(task.for_client(client).scalars(size, loss), norm)
            updates.append(Update((client,), scalars))
            factors.append(factor)
        return [*updates, Update((), {}, {"delta": _require_finite(self._round.total(np.array(factors)))})]


def _require_finite(values: Array) -> Array:
    if not np.isfinite(np.einsum("i->", values)):
        raise DivergedError("a client diverged")
    return values
