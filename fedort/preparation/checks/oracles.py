"""Ways to run a model for the self-check, and to compare what comes out."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from fedort.core.arrays import Array
from fedort.data.samples import Feeds
from fedort.engine.runtime import cpu_session, gist
from fedort.graph.builder import IR_VERSION
from fedort.graph.nodes import attribute
from fedort.graph.serialization import with_inputs
from fedort.graph.structure import cloned, data_inputs
from fedort.preparation.lowering import make_runnable
from fedort.preparation.passes.precision import use_float32
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.trace import announce

Evaluate = Callable[[Feeds], Sequence[Array]]
Parts = Sequence[Sequence[Array]]  # each output's value on each of several batches
Oracle = Callable[[Feeds], Parts]


class Original:
    """The user's model, run by one implementation after another, since none is always right."""

    def __init__(self, model: ir.Model, fixed_batch: int | None) -> None:
        self._model, self._fixed_batch = model, fixed_batch
        self._load = cache(lambda implementation: implementation(model))

    def opinions(self, feeds: Feeds) -> Iterator[tuple[Oracle, Parts]]:
        failures: list[str] = []
        # The first two divide an overhanging window by its full size, unlike PyTorch and later ORT.
        overhangs = any(attribute(node, "ceil_mode") for node in self._model.graph.all_nodes())
        for implementation in (runner, _reference, _mended):
            if implementation is _mended and len(failures) < 2 and not overhangs:
                return
            oracle = partial(self._run, implementation)
            try:
                parts = oracle(feeds)
            except Exception as error:  # ORT's errors share no narrower base
                failures.append(gist(error))
            else:
                yield oracle, parts
        if len(failures) == 3:
            raise Refusal(f"the model cannot be checked, because it does not run as it is: {failures[0]}")

    def _run(self, implementation: Callable[[ir.Model], Evaluate], feeds: Feeds) -> Parts:
        announce("running the original graph")
        evaluate, count = self._load(implementation), len(next(iter(feeds.values())))
        step = self._fixed_batch or count
        results = [evaluate({n: a[at : at + step] for n, a in feeds.items()}) for at in range(0, count, step)]
        return list(zip(*results, strict=True))


def runner(model: ir.Model, optimize: bool = False) -> Evaluate:
    proto, weights = with_inputs(model)
    proto.ir_version = min(proto.ir_version, IR_VERSION)
    session = cpu_session(proto.SerializeToString(), threads=0, optimize=optimize)
    return lambda feeds: list(session.run(None, _typed(model, feeds) | weights))


def _mended(model: ir.Model) -> Evaluate:
    """Run the model on ORT after only the passes that make it run at all. This is the last resort."""
    copy = cloned(model)
    use_float32(copy)
    make_runnable(copy, Counter())
    return runner(copy)


def _reference(model: ir.Model) -> Evaluate:
    proto, weights = with_inputs(model)
    evaluator = ReferenceEvaluator(proto)

    def evaluate(feeds: Feeds) -> Sequence[Array]:
        with warnings.catch_warnings(action="ignore"):
            return evaluator.run(None, _typed(model, feeds) | weights)  # type: ignore[return-value]

    return evaluate


def _typed(model: ir.Model, feeds: Feeds) -> dict[str, Array]:
    return {v.name: feeds[v.name].astype(v.dtype.numpy()) for v in data_inputs(model.graph)}


def close(expected: Array, actual: Array, tolerance: float) -> Array:
    """Which elements agree, to a share of the largest value. Where NaN is expected, anything does."""
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    near: Array = np.isclose(actual, expected, rtol=0, atol=tolerance * scale + 1e-6)
    return near | np.isnan(expected)


def agree(parts: Sequence[Array], whole: Array, tolerance: float) -> bool:
    """Whether the batches' results, joined along some axis, are the whole's."""
    return any(
        joined.size == whole.size
        and (joined.shape == whole.shape or len(parts) > 1)
        and close(joined.ravel(), whole.ravel(), tolerance).all()
        for joined in _joinings([np.asarray(part, np.float64) for part in parts])
    )


def _joinings(parts: list[Array]) -> Iterator[Array]:
    yield parts[0]
    if len(parts) > 1 and len({part.shape for part in parts}) == 1:
        yield from (np.stack(parts, axis) for axis in range(parts[0].ndim + 1))
