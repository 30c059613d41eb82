"""In inference mode, the rewritten graph must compute what the user's does, example by example."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.data.samples import Feeds, Sizes, ragged, sample
from fedort.engine.runtime import gist
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, describe
from fedort.graph.rewrite import rewrite
from fedort.graph.structure import cloned, keeping, set_array
from fedort.preparation.checks.differences import noise
from fedort.preparation.checks.oracles import Evaluate, Oracle, Original, Parts, agree, close, runner
from fedort.preparation.inputs import Inputs
from fedort.preparation.passes.batch import WAY_OUT
from fedort.preparation.passes.noise_off import likeliest_class
from fedort.preparation.refusal import READ_BEFORE, Refusal
from fedort.preparation.tracing.trace import RANDOM, announce

_TOLERANCE = 1e-3  # of an output's largest value
_HALF_TOLERANCE = 5e-2  # where the original computes in 16 bits
_NEIGHBOUR_TOLERANCE = 1e-5  # one graph on batches of one shape rounds alike


@dataclass(frozen=True)
class Verdict:
    """What the forward check learned about a model that passed it."""

    optimize: bool  # whether the two also agree under ORT's optimizer
    mixes_examples: bool  # whether the user's own graph makes an example's output depend on the others


def check_forward(
    original: ir.Model, rewritten: ir.Model, inputs: Inputs, sizes: Sizes, weights: Collection[Value]
) -> Verdict:
    """Raise unless the two agree on a plain batch, and on ragged ones."""
    count = 2 * inputs.fixed_batch if inputs.fixed_batch else max(sizes[0], 3)
    random = np.random.default_rng(2)
    plain = {field.name: sample(field, (count, sizes[1]), random) for field in inputs.fields}
    pair = _Pair(cloned(original), cloned(rewritten), inputs.fixed_batch)
    pair.make_telling(sorted(value.name for value in weights), random)

    oracle, optimize = pair.compare(plain, True)
    mixes_examples = pair.compare_mixing(plain, oracle, optimize)
    for feeds in ragged(plain, inputs.fields, inputs.padding):
        if _takes(oracle, feeds):
            _, optimize = pair.compare(feeds, optimize)
            mixes_examples |= pair.compare_mixing(feeds, oracle, optimize)
    return Verdict(optimize, mixes_examples)


def _takes(oracle: Oracle, feeds: Feeds) -> bool:
    """Whether the original runs on a ragged batch, with outputs that can be compared.

    What we padded may have been no sequence, or an output's size may follow a batch's longest example.
    """
    try:
        return all(len({np.shape(part) for part in parts}) == 1 for parts in oracle(feeds))
    except Exception:  # ORT's errors share no narrower base
        return False


@rewrite("", *RANDOM, nested=True)
def _fixed_noise(node: ir.Node) -> ir.Value:
    """Replace a random operator with a constant, in both graphs alike, so that they can be compared."""
    if node.op_type == "Multinomial":
        return likeliest_class(node)  # type: ignore[no-any-return]
    like = node.outputs[0].dtype or ir.DataType(attribute(node, "dtype", ir.DataType.FLOAT))
    shape = op.Shape(node.inputs[0]) if node.inputs else attribute(node, "shape")
    return op.Expand(np.array(0.5, like.numpy()), shape)  # type: ignore[no-any-return]


class _Pair:
    """The user's graph and the rewritten one, ready to be run side by side."""

    def __init__(self, original: ir.Model, rewritten: ir.Model, fixed_batch: int | None) -> None:
        self._models, self._fixed_batch = (original, rewritten), fixed_batch
        self._original = Original(original, fixed_batch)
        self._runner = cache(lambda optimize: runner(rewritten, optimize))
        values = [*original.graph.inputs, *original.graph.initializers.values()]
        has_halves = any(value.dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) for value in values)
        self._tolerance = _HALF_TOLERANCE if has_halves else _TOLERANCE

    def make_telling(self, weights: Sequence[str], random: np.random.Generator) -> None:
        """Fix the noise, and vary the weights that start as all zeros or ones, which would hide a fault."""
        for model in self._models:
            _fixed_noise(model.graph)
        for name in weights:
            values = [m.graph.initializers[name] for m in self._models if name in m.graph.initializers]
            if values and (array := _array(values[0])).min() == array.max():
                varied = (array + 0.1 * noise(random, array.shape)).astype(array.dtype)
                for value in values:
                    set_array(value, varied.astype(_array(value).dtype))

    def compare(self, feeds: Feeds, optimize: bool) -> tuple[Oracle, bool]:
        """Raise unless the outputs agree. Returns the oracle, and whether the optimizer was on."""
        actual = cache(lambda optimized: self._outputs(feeds, optimized))
        for oracle, expected in self._original.opinions(feeds):
            for optimized in (True, False) if optimize else (False,):
                results = actual(optimized)
                if results and all(
                    agree(*two, self._tolerance) for two in zip(expected, results, strict=True)
                ):
                    return oracle, optimized
        raise self._refusal(feeds, "gives other values")

    def compare_mixing(self, feeds: Feeds, oracle: Oracle, optimize: bool) -> bool:
        """Whether both graphs mix examples. It is a fault if only the rewritten one does."""
        if not _mixes_examples(self._runner(optimize), feeds):
            return False
        if self._fixed_batch or not _mixes_examples(lambda fed: _joined(oracle(fed)), feeds):
            raise self._refusal(feeds, "makes an example's output depend on the others in its batch")
        return True

    def _outputs(self, feeds: Feeds, optimize: bool) -> Sequence[Array]:
        announce("running the rewritten graph")
        try:
            return self._runner(optimize)(feeds)
        except Exception as error:  # ORT's errors share no narrower base
            if optimize:
                return []
            raise Refusal(f"the rewritten graph does not run: {gist(error)}") from None

    def _refusal(self, feeds: Feeds, fault: str) -> Refusal:
        node = self._first_to_differ(feeds)
        way_out = WAY_OUT if self._fixed_batch else f"Export the model without that node, or {READ_BEFORE}"
        place = f"{describe(node)}: " if node else ""
        return Refusal(f"{place}once rewritten for training, the graph {fault}. {way_out}")

    def _first_to_differ(self, feeds: Feeds) -> ir.Node | None:
        """The first node whose result differs, among those that the rewriting left in place."""
        original, rewritten = self._models
        survivors = ir.convenience.create_value_mapping(rewritten.graph, include_subgraphs=False)
        watched = [value for node in original.graph for value in node.outputs if value.name in survivors]
        names = [str(value.name) for value in watched]
        _, expected = next(Original(keeping(original, names), self._fixed_batch).opinions(feeds))
        for value, parts, whole in zip(
            watched, expected, runner(keeping(rewritten, names))(feeds), strict=True
        ):
            is_values = isinstance(whole, np.ndarray) and whole.dtype.kind in "fb"  # and not sizes or places
            if is_values and not agree(parts, whole, self._tolerance):
                return value.producer()
        return None


def _mixes_examples(evaluate: Evaluate, feeds: Feeds) -> bool:
    """Whether any element of an output depends on more than one example.

    Change the first example, and then all the others. No element of an output may follow both.
    """

    def changed(rows: slice) -> Sequence[Array]:
        copies = {name: array.copy() for name, array in feeds.items()}
        for name, array in feeds.items():
            copies[name][rows] = np.roll(array, -1, axis=0)[rows]
        return evaluate(copies)

    for base, *others in zip(evaluate(feeds), changed(slice(1)), changed(slice(1, None)), strict=True):
        if all(other.shape == base.shape for other in others):
            first, rest = (close(base.astype(np.float64), other, _NEIGHBOUR_TOLERANCE) for other in others)
            if not (first | rest).all():
                return True
    return False


def _joined(parts: Parts) -> list[Array]:
    return [np.stack(batches) for batches in parts]


def _array(value: Value) -> Array:
    return np.asarray(value.const_value.numpy())
