"""Trains with DP-SGD. The algorithm is given the noisy gradient, and never the data."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from msgspec.structs import replace
from onnx import helper, numpy_helper

from fedort.core.errors import InputError, listing
from fedort.core.randomness import derive
from fedort.data.augmentation.augmenter import augmented
from fedort.data.dataset import Dataset
from fedort.engine.compute import Compute
from fedort.engine.dp_sgd.gradients import ClippedGradients
from fedort.engine.loading import load_module
from fedort.engine.loop import Progress, begin
from fedort.graph.proto import ProtoGraph, attributes_of, drop_unused
from fedort.privacy.dp_sgd import one_round
from fedort.privacy.noise import Noise, poisson_sample
from fedort.rounds.messages import Task
from fedort.rounds.program import CALL, MODEL, Program, Variable
from fedort.store.bundle import GRADIENT, LOSS, Bundle

_NOISY = "fedort/noisy_gradient/"
_REFUSAL = 'privacy.unit = "example" does not go with'


class PrivateLearner:
    """A model and a program, loaded for DP-SGD. `module` has the weights and the variables."""

    def __init__(self, bundle: Bundle, program: Program, compute: Compute) -> None:
        self.program, self._bundle, fed = program, bundle, check_private_training(bundle, program)
        compute = replace(compute.resolved() if compute.device == "auto" else compute, engine="portable")
        self.module, self._noisy = load_module(bundle, fed, compute), fed.variables[-1]
        self.gradients = ClippedGradients(bundle, compute)

    def fit(
        self,
        data: Dataset,
        task: Task,
        noise: Noise,
        client: str,
        on_step: Callable[[Progress], bool | None] | None = None,
    ) -> Progress:
        """Run a client's task as `loop.fit` does. No loss is computed, since it would not be private."""
        terms, local, module, labels = task.dp_sgd, task.local, self.module, (task.round, client)
        assert terms is not None
        multiplier, rate, steps = one_round(terms, local.batch_size, len(data), local.step_count(len(data)))
        # An example shifts the others' dropout and augmentation, so those must be as secret as the batches.
        seed = derive(noise.uniform(2, "seed", *labels).tobytes().hex())
        expected, per_epoch, nothing = rate * len(data), math.ceil(1 / rate - 1e-9), Dataset({}, data.source)
        begin(module, data, local, seed)
        for step in range(steps):
            total = noise(self._noisy.size, "gradient", *labels, step).astype(np.float32)
            total *= multiplier * terms.norm
            if len(rows := poisson_sample(noise, len(data), rate, "batch", *labels, step)):
                key = derive(seed, step)
                (batch,) = augmented([data.take(rows)], data.schema, self._bundle.signature, key)
                self.gradients.add(total, module.get_weights(), batch, terms.norm, key, terms.piece_size)
            total /= expected
            module.write(self._noisy, total)
            module.set_scalars(steps=step, epoch=step // per_epoch)
            module.step(nothing, 0)
            if on_step:
                on_step(Progress(step + 1, round((step + 1) * expected), math.nan, math.nan))
        module.set_scalars(steps=steps)
        module.run("finish", tuple)
        return Progress(steps, round(steps * expected), 0.0, 0.0)


def check_private_training(bundle: Bundle, program: Program) -> Program:
    """The program with its one gradient as a last variable. Raises InputError if DP-SGD cannot cover it."""
    if statistics := [p.name for p in bundle.manifest.parameters if p.role == "statistic"]:
        raise InputError(
            f"{_REFUSAL} BatchNorm's statistics ({listing(statistics, 2)}), which mix a batch's examples; "
            'set model.batch_norm = "frozen", or use a model with GroupNorm or LayerNorm'
        )
    if bundle.index.couples_examples:
        raise InputError(f"{_REFUSAL} this loss, which compares a batch's examples with each other")
    bundle.check_engine("portable")
    models, fields = (
        [onnx.load_from_string(stage.graph) for stage in program.stages],
        {f.name for f in bundle.signature},
    )
    calls = [
        (at, node) for at, model in enumerate(models) for node in model.graph.node if node.op_type == CALL
    ]
    reads_data = any(value.name in fields for model in models for value in model.graph.input)
    if (
        reads_data
        or len(calls) != 1
        or any(stage.over_data for stage in program.stages)
        or not _is_plain(calls[0][1])
    ):
        raise InputError(
            f"{_REFUSAL} this algorithm. A step may read the data only through one "
            "client.gradient(client.weights, batch), and begin and finish not at all"
        )
    ((at, call),), tensors = calls, {_NOISY + p.name: p.shape for p in bundle.manifest.trainable}
    _feed(models[at].graph, call, tensors)
    stages = list(program.stages)
    stages[at] = replace(stages[at], graph=models[at].SerializeToString())
    noisy = Variable("scratch", _NOISY, _NOISY, tensors, is_vector=True)
    return replace(program, variables=(*program.variables, noisy), stages=tuple(stages))


def _is_plain(call: onnx.NodeProto) -> bool:
    """Whether it asks only for the model's own gradient, at the current weights."""
    settings, given = attributes_of(call), [name.removeprefix(call.name) for name in call.output]
    is_current = [name.decode() for name in settings["takes"]] == list(call.input)
    return (
        settings["part"].decode() == MODEL
        and is_current
        and all(y == LOSS or y.startswith(GRADIENT) for y in given)
    )


def _feed(graph: onnx.GraphProto, call: onnx.NodeProto, tensors: dict[str, tuple[int, ...]]) -> None:
    """Put inputs in place of the call's gradients, and zero in place of its loss."""
    target, others = ProtoGraph(graph, _NOISY), [node for node in graph.node if node.op_type != CALL]
    graph.initializer.append(numpy_helper.from_array(np.zeros((), np.float32), _NOISY))
    for name, shape in tensors.items():
        target.add_input(shape, name)
    sources = {y: _NOISY + y.removeprefix(call.name).removeprefix(GRADIENT) for y in call.output}
    sources[call.name + LOSS] = _NOISY
    del graph.node[:]
    graph.node.extend([*(helper.make_node("Identity", [x], [y]) for y, x in sources.items()), *others])
    drop_unused(graph)
