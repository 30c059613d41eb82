"""Find the node at which NaN or infinity began, by repeating the first steps of training that diverged."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np
import onnx

from fedort.config.settings import LocalSettings
from fedort.core.arrays import Array, Weights
from fedort.core.errors import LOWER_RATE, DivergedError
from fedort.data.dataset import Dataset
from fedort.engine.compute import DEFAULT
from fedort.engine.graph_files import graph_session, read_graph
from fedort.engine.loop import begin, plan_steps
from fedort.engine.module import Learner, random_key
from fedort.store.bundle import RANDOM_KEY, Bundle

_STEPS = 20  # are repeated. A later divergence has grown over many steps, and no one node is its cause


def explained(
    error: DivergedError,
    module: Learner,
    restart: Callable[[], None],
    data: Dataset,
    local: LocalSettings,
    seed: int,
    untrained: bool,
) -> DivergedError:
    """The error with its cause, if that is found.

    `restart` puts the module back as it was before training, and `untrained` says that no step came before.
    """
    end = module.get_weights()
    restart()
    begin(module, data, local, seed)
    cause = ""
    for step, (batch, key) in enumerate(itertools.islice(plan_steps(module, data, local, seed), _STEPS), 1):
        before = module.get_weights()
        if not (np.isfinite(module.step(batch, key)) and np.isfinite(module.get_weights()).all()):
            with suppress(Exception):  # it takes more memory than a step, and the error stands without it
                cause = _cause(module, before, batch, key, step, untrained)
            break
    module.set_weights(end)
    return DivergedError(f"{error}. {cause}", cause) if cause else error


def _cause(module: Learner, weights: Weights, batch: Dataset, key: int, step: int, untrained: bool) -> str:
    feeds = {**module.bundle.manifest.split(weights), **batch.arrays, RANDOM_KEY: random_key(key)}
    if (place := _first_place(module.bundle, module.engine, feeds)) is None:
        return f"It began in step {step}, in the optimizer's update. {LOWER_RATE}"
    if untrained and step == 1:
        return (
            f"It began in step 1, at {place}. No weight had changed yet, so the learning rate is not the "
            "cause: look at the values that the data gives that node, and at the data's scale"
        )
    return f"It began in step {step}, at {place}. {LOWER_RATE}"


def _first_place(bundle: Bundle, engine: str, feeds: Mapping[str, Array]) -> str | None:
    name = bundle.gradient_graph(engine)
    graph = (model := read_graph(bundle, name, DEFAULT)).graph
    makers = {value: node for node in graph.node for value in node.output if value}
    # The loss comes first, and then the gradients and statistics.
    results = [value for output in graph.output for value in makers[output.name].input]
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=value) for value in makers)
    session = graph_session(model, bundle, DEFAULT, optimize=False)
    given = {value.name: feeds.get(value.name) for value in session.get_inputs()}
    given |= {value.name: _zeros(value) for value in graph.input if value.name not in feeds}
    faulty = {
        value: array
        for value, array in zip(makers, session.run(None, given), strict=True)
        if isinstance(array, np.ndarray) and array.dtype.kind == "f" and not np.isfinite(array).all()
    }
    first = next((value for value in results if value in faulty), None)
    if first is None:
        return None
    node = _origin(first, makers, faulty)
    place = node.doc_string or f"node {node.name} ({node.op_type})"
    return place if first == results[0] else f"the gradient of {place}"


def _origin(value: str, makers: Mapping[str, onnx.NodeProto], faulty: Mapping[str, Array]) -> onnx.NodeProto:
    """The node that first gave NaN or infinity on the way to this value. A mask's −∞ does not count."""
    trail = [makers[value]]
    while sources := [name for name in trail[-1].input if name in faulty]:
        trail.append(makers[max(sources, key=lambda name: bool(np.isnan(faulty[name]).any()))])
    if trail[-1].op_type in ("Where", "Add", "Constant", "ConstantOfShape", "Expand"):
        trail = [n for n in trail if any(np.isnan(faulty.get(y, 0.0)).any() for y in n.output)] or trail
    return trail[-1]


def _zeros(value: onnx.ValueInfoProto) -> Array:
    """Zeros for an input of release 1's in-place graph: a gradient buffer, or their switch."""
    kind = value.type.tensor_type
    return np.zeros(
        [size.dim_value for size in kind.shape.dim], onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
    )
