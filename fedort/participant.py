"""A client's local work: training and evaluation. Devices, simulation workers and Flower nodes all use it."""

import logging
import math
from collections.abc import Callable

import numpy as np

from fedort.algorithms import plain, release1
from fedort.core.arrays import Array, Weights
from fedort.core.errors import DivergedError
from fedort.core.randomness import derive
from fedort.data.dataset import Dataset
from fedort.data.partition.schemes import hold_out
from fedort.engine.compute import DEFAULT, Compute
from fedort.engine.divergence import explained
from fedort.engine.dp_sgd.learner import PrivateLearner
from fedort.engine.evaluator import Evaluator, Score, load_formula
from fedort.engine.loading import load_module
from fedort.engine.loop import Progress, fit
from fedort.engine.module import Learner
from fedort.metrics.statistics import Tally
from fedort.privacy.noise import Noise, secret_noise
from fedort.rounds.messages import Broadcast, State, Task, Update
from fedort.rounds.personal import ParameterSplit, with_own_weights
from fedort.rounds.program import OWN_STATISTICS, OWN_WEIGHTS, Program
from fedort.store.bundle import Bundle
from fedort.strategies.stages import Stages

log = logging.getLogger(__name__)

Fitted = tuple[dict[str, Array], float, State]  # the vectors to send, the summed loss, and what is kept


def training_seed(task: Task, client: str) -> int:
    return derive(task.seed, "train", task.round, client)


class Participant:
    """Does tasks for any number of clients in turn, with one training module and no state between them."""

    def __init__(
        self,
        bundle: Bundle,
        compute: Compute = DEFAULT,
        on_step: Callable[[Progress], None] | None = None,
    ) -> None:
        self.noise: Noise = secret_noise  # a simulation puts a seeded source here
        self.program: Program | None = None  # the driver's to set, before a task that names an algorithm
        self.load_learner: Callable[[Program], Learner] = lambda program: load_module(
            bundle, program, compute
        )
        self.on_batch: Callable[[], object] = lambda: None  # called as it evaluates
        self._on_step = on_step
        self._bundle = bundle
        self._compute = compute
        self._split = ParameterSplit(bundle.manifest)
        self._traced: tuple[object, Program] | None = None
        self._loaded: tuple[Program, Learner] | None = None
        self._private: PrivateLearner | None = None
        self._statistics: Learner | None = None  # follows BatchNorm's, under an algorithm's own weights
        self._evaluator: Evaluator | None = None
        self._stages: Stages | None = None

    def work(
        self,
        task: Task,
        given: Broadcast,
        client: str,
        data: Dataset,
        state: State,
        fitted: Fitted | None = None,
    ) -> tuple[Update, State]:
        """Train or evaluate. Returns the update, and the state that the client keeps if that counts.

        `fitted` is the result of its training, if that has been done already.
        """
        training, held_out = hold_out(data, task.holdout, task.seed, client)
        stages, weights = self.stages(task), given["weights"]
        if task.personal:
            weights = self._split.together(
                weights, state["personal"] if "personal" in state else given["personal"]
            )
        if task.kind == "train":
            return self._train(stages, weights, given, client, training, state, fitted)
        judged = held_out if task.scope == "holdout" else data
        return self._evaluate(task, with_own_weights(weights, state), client, judged), {}

    def load(self, task: Task) -> None:
        """Load everything that this run's tasks need, so that the bundle's files can be removed."""
        (self._private_learner if task.dp_sgd else self._learner)(self.stages(task).program)
        self._evaluator = Evaluator(self._bundle, self._compute)

    def stages(self, task: Task) -> Stages:
        """The task's program, and the clipping, noise and compression that it applies to an update."""
        if self._stages is None or self._stages.task != task:
            if task.personal != self._split.personal_names:
                self._split = ParameterSplit(self._bundle.manifest, task.personal)
            self._stages = Stages(task, self._split, self._program_for(task))
        return self._stages

    def score(self, weights: Weights, data: Dataset, tally: Tally | None = None) -> Score:
        """Evaluate the weights on the data. Raises DivergedError if the loss is not finite."""
        self._evaluator = self._evaluator or Evaluator(self._bundle, self._compute)
        score = self._evaluator.score(weights, data, tally, self.on_batch)
        if not np.isfinite(score.loss):
            raise DivergedError("the loss on the held-out data is NaN or infinite")
        return score

    def _train(
        self,
        stages: Stages,
        weights: Weights,
        given: Broadcast,
        client: str,
        data: Dataset,
        state: State,
        fitted: Fitted | None,
    ) -> tuple[Update, State]:
        task, program = stages.task.for_client(client), stages.program
        try:
            vectors, loss, kept = fitted or self._fit(task, program, weights, given, client, data, state)
        except DivergedError as error:
            if not task.is_private:
                raise
            # Reporting a failure would leak something about the data that ε does not account for.
            log.warning("%s: round %d: %s, so it sends no change", client, task.round, error)
            vectors = {name: np.zeros(size, np.float32) for name, size in stages.packing.sizes.items()}
            loss, kept = 0, dict(state)
        scalars = task.scalars(len(data), loss)
        update, left_out = stages.outgoing(client, vectors, scalars, state, self.noise)
        for sent, total in program.accumulations():
            kept[total.key] = kept.get(total.key, np.float32(0)) + update.vectors[sent.key]
        return update, kept | left_out

    def _fit(
        self,
        task: Task,
        program: Program,
        weights: Weights,
        given: Broadcast,
        client: str,
        data: Dataset,
        state: State,
    ) -> Fitted:
        private = self._private_learner(program) if task.dp_sgd else None
        module, seed = private.module if private else self._learner(program), training_seed(task, client)

        def start() -> None:
            module.set_weights(weights)
            known = [(v, weights) for v in program.of("received")] + [
                (v, given[v.key]) for v in program.of("server")
            ]
            module.reset(known + [(v, state[v.key]) for v in program.of("kept") if v.key in state])
            module.set_scalars(round=task.round)

        start()
        try:
            if private:
                result = private.fit(data, task, self.noise, client, self._on_step)
            else:
                result = fit(module, data, task.local, seed, self._on_step)
            vectors, kept = self._results(module, program, given, state)
            if self._statistics and OWN_WEIGHTS in kept:
                # Other weights give other activations, so the shared statistics would not fit them.
                self._statistics.set_weights(with_own_weights(weights, state | kept))
                fit(self._statistics, data, task.local, seed)
                kept[OWN_STATISTICS] = self._statistics.get_weights()[len(kept[OWN_WEIGHTS]) :].copy()
        except DivergedError as error:
            if task.is_private:
                raise
            raise explained(error, module, start, data, task.local, seed, task.round == 1) from None
        return vectors, result.loss * task.local.examples_seen(len(data)), kept

    def _results(
        self, module: Learner, program: Program, given: Broadcast, state: State
    ) -> tuple[dict[str, Array], State]:
        split = self._split
        shared, personal = split.apart(module.get_weights())
        vectors = {"delta": shared} | {variable.key: module.read(variable) for variable in program.of("sent")}
        kept = {variable.key: module.read(variable) for variable in program.of("kept")}
        kept |= {"personal": personal} if split.personal_names else {}
        with np.errstate(all="ignore"):
            delta = shared[split.trainable]  # BatchNorm's statistics are sent as values, not changes
            if assigned := program.of("delta"):
                delta[...] = module.read(assigned[0])
            else:
                delta -= given["weights"][split.trainable]
            new = *vectors.values(), *(value for key, value in kept.items() if value is not state.get(key))
            total = sum(float(np.einsum("i->", vector)) for vector in new)
        if not math.isfinite(total):  # one sum is quicker to check than every value
            raise DivergedError("training diverged: a weight became NaN or infinite")
        return vectors, kept

    def _program_for(self, task: Task) -> Program:
        if task.algorithm:
            assert self.program and self.program.fingerprint == task.algorithm.fingerprint
            return self.program
        recipe = task.rule, task.local.as_optimizer(), task.personal
        if self._traced is None or self._traced[0] != recipe:
            self._traced = recipe, release1.program_for(task.rule, recipe[1], self._split)
        return self._traced[1]

    def _learner(self, program: Program) -> Learner:
        if self._loaded is None or self._loaded[0] is not program:
            self._loaded, manifest = (program, self.load_learner(program)), self._bundle.manifest
            has_own = any(variable.key == OWN_WEIGHTS for variable in program.variables)
            if has_own and manifest.size > manifest.trainable_size:
                self._statistics = load_module(self._bundle, plain.statistics(manifest), self._compute)
        return self._loaded[1]

    def _private_learner(self, program: Program) -> PrivateLearner:
        if self._private is None or self._private.program is not program:
            self._private = PrivateLearner(self._bundle, program, self._compute)
        return self._private

    def _evaluate(self, task: Task, weights: Weights, client: str, data: Dataset) -> Update:
        what, tally = self._bundle.index.prediction, None
        if what and task.wanted:
            tally = Tally(what, task.wanted, tuple(map(load_formula, task.wanted.formulas)))
        score = self.score(weights, data, tally) if len(data) else Score(0, 0, 0)
        scalars = {
            "examples": len(data),
            "loss": score.loss * len(data),
            "correct": score.correct,
            "labels": score.labels,
        }
        return Update((client,), scalars, statistics=tally.vector if tally else None)
