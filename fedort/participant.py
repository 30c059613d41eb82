"""A client's local work: training and evaluation. Devices, simulation workers and Flower nodes all use it."""

import logging
import math
from collections.abc import Callable

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.errors import DivergedError
from fedort.core.randomness import derive
from fedort.data.dataset import Dataset
from fedort.data.partition.schemes import hold_out
from fedort.engine.compute import DEFAULT, Compute
from fedort.engine.divergence import explained
from fedort.engine.evaluator import Evaluator, Score
from fedort.engine.loading import load_module
from fedort.engine.loop import Progress, fit
from fedort.engine.module import TrainingModule
from fedort.engine.rules import make_rule
from fedort.privacy.noise import Noise, secret_noise
from fedort.rounds.local_rules import ControlVariates, NormalizedSteps, Proximal
from fedort.rounds.messages import Broadcast, State, Task, Update
from fedort.rounds.personal import ParameterSplit
from fedort.store.bundle import Bundle
from fedort.strategies.stages import Stages

log = logging.getLogger(__name__)


class Participant:
    """Does tasks for any number of clients in turn, with one training module and no state between them."""

    def __init__(
        self,
        bundle: Bundle,
        compute: Compute = DEFAULT,
        on_step: Callable[[Progress], None] | None = None,
    ) -> None:
        self.noise: Noise = secret_noise  # a simulation puts a seeded source here
        self._on_step = on_step
        self._bundle = bundle
        self._compute = compute
        self._split = ParameterSplit(bundle.manifest)
        self._module: TrainingModule | None = None
        self._evaluator: Evaluator | None = None
        self._stages: Stages | None = None

    def work(
        self, task: Task, given: Broadcast, client: str, data: Dataset, state: State
    ) -> tuple[Update, State]:
        """Train or evaluate. Returns the update, and the state that the client keeps if that counts."""
        training, held_out = hold_out(data, task.holdout, task.seed, client)
        weights = self.model(task, given, state)
        if task.kind == "train":
            return self._train(task, weights, given, client, training, state)
        return self._evaluate(weights, client, held_out), {}

    def load(self, task: Task) -> None:
        """Load everything that this run's tasks need, so that the bundle's files can be removed."""
        self._split_for(task)
        self._module_for(task)
        if task.holdout:
            self._evaluator = Evaluator(self._bundle, self._compute)

    def stages(self, task: Task) -> Stages:
        """The clipping, noise and compression that this task applies to an update."""
        if self._stages is None or self._stages.task != task:
            self._split_for(task)
            self._stages = Stages(task, self._split)
        return self._stages

    def model(self, task: Task, given: Broadcast, state: State) -> Weights:
        """The client's full weights: the global ones, joined with its personal ones."""
        self._split_for(task)
        if not task.personal:
            return given["weights"]
        personal = state["personal"] if "personal" in state else given["personal"]
        return self._split.together(given["weights"], personal)

    def score(self, weights: Weights, data: Dataset) -> Score:
        """Evaluate the weights on the data. Raises DivergedError if the loss is not finite."""
        self._evaluator = self._evaluator or Evaluator(self._bundle, self._compute)
        score = self._evaluator.score(weights, data)
        if not np.isfinite(score.loss):
            raise DivergedError("the loss on the held-out data is NaN or infinite")
        return score

    def _train(
        self, task: Task, weights: Weights, given: Broadcast, client: str, data: Dataset, state: State
    ) -> tuple[Update, State]:
        seed = derive(task.seed, "train", task.round, client)
        try:
            vectors, loss, kept = self._fit(task, weights, given, seed, data, state)
        except DivergedError as error:
            if not task.clipping:
                module = self._module_for(task)
                raise explained(error, module, weights, data, task.local, seed, task.round == 1) from None
            # Reporting a failure would leak something about the data that ε does not account for.
            log.warning("%s: round %d: %s, so it sends no change", client, task.round, error)
            vectors, loss, kept = {"delta": np.zeros(self._split.shared.size, np.float32)}, 0, dict(state)
        scalars = task.counts(len(data)) | ({} if task.clipping else {"loss": loss})
        update, left_out = self.stages(task).outgoing(client, vectors, scalars, state, self.noise)
        if "control" in vectors:  # as the server decodes it, so that c stays the mean of the cᵢ
            kept["control"] = state.get("control", np.float32(0)) + update.vectors["control"]
        return update, kept | left_out

    def _fit(
        self, task: Task, weights: Weights, given: Broadcast, seed: int, data: Dataset, state: State
    ) -> tuple[dict[str, Array], float, State]:
        """Train locally. Returns the vectors to send, the summed loss, and the personal parameters."""
        split, module = self._split, self._module_for(task)
        module.set_weights(weights)
        module.reset_rule()
        if isinstance(task.rule, Proximal):
            module.set_references(split.shared, given["weights"])
        elif isinstance(task.rule, ControlVariates):
            module.set_references(split.shared, given["control"] - state.get("control", np.float32(0)))
        result = fit(module, data, task.local, seed, self._on_step)

        shared, personal = split.apart(module.get_weights())
        vectors: dict[str, Array] = {"delta": shared}
        kept: State = {"personal": personal} if task.personal else {}
        with np.errstate(all="ignore"):
            delta = shared[split.trainable]  # BatchNorm's statistics are sent as values, not changes
            delta -= given["weights"][split.trainable]
            if isinstance(task.rule, ControlVariates):
                vectors["control"] = -given["control"] - delta / np.float32(result.steps * task.local.lr)
            elif isinstance(task.rule, NormalizedSteps):
                delta /= task.rule.effective(result.steps, task.local.momentum)
            total = sum(float(np.einsum("i->", vector)) for vector in (*vectors.values(), *kept.values()))
        if not math.isfinite(total):  # one sum is quicker to check than every value
            raise DivergedError("training diverged: a weight became NaN or infinite")
        return vectors, result.loss * task.local.examples_seen(len(data)), kept

    def _split_for(self, task: Task) -> None:
        if task.personal != self._split.personal_names:
            self._split = ParameterSplit(self._bundle.manifest, task.personal)

    def _module_for(self, task: Task) -> TrainingModule:
        rule = make_rule(task.local, task.rule, (p.name for p in self._split.shared.parameters))
        if self._module is None or self._module.rule != rule:
            self._module = load_module(self._bundle, rule, self._compute, fused=True)
        return self._module

    def _evaluate(self, weights: Weights, client: str, data: Dataset) -> Update:
        if not len(data):
            return Update((client,), {"examples": 0, "loss": 0, "correct": 0, "labels": 0})
        score = self.score(weights, data)
        scalars = {
            "examples": len(data),
            "loss": score.loss * len(data),
            "correct": score.correct,
            "labels": score.labels,
        }
        return Update((client,), scalars)
