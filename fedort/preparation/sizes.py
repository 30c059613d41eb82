"""Search for sizes at which a model with free axes runs, within bounds on memory and work."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from fedort.core.errors import listing, shape_text
from fedort.core.signature import Field
from fedort.data.samples import Sizes, example_size, sample
from fedort.graph.builder import Value
from fedort.graph.serialization import is_large
from fedort.preparation.inputs import Inputs
from fedort.preparation.refusal import Refusal
from fedort.preparation.tracing.trace import Misfit, Trace, assume, forget, trace

# Small ones first: each trial tells what the larger ones would cost.
_LIKELY_SIZES = (32, 64, 12, 6, 48, 28, 128, 96, 160, 224, 256, 299, 384, 512, 784, 1024)
_SIZES_TO_TRY = tuple(dict.fromkeys((*_LIKELY_SIZES, *range(64, 0, -1))))
_FOR_LARGE_MODELS = (6, 10)  # every value of every layer is kept while a model is prepared
_LARGEST_EXAMPLE = 2**23  # values
_TRIAL_BYTES = 2**29  # of all the values in one trial
_SEARCH_BYTES = (
    2**32
)  # over all trials. It stands for time, which would make the result depend on the machine


class NoSizeFits(Refusal):
    """The model runs at none of the sizes tried, so the user must give an input's shape."""


def feed_samples(values: Sequence[Value], fields: Sequence[Field], sizes: Sequence[Sizes]) -> None:
    random = np.random.default_rng(0)
    for value, field in zip(values, fields, strict=True):
        samples = [sample(field, each, random) for each in sizes]
        assume(value, Trace(samples, from_data=True, elastic=None in field.shape))


def find_sizes(graph: ir.Graph, inputs: Inputs) -> list[int]:
    """Two sizes of the free axes at which the model runs. They are equal if only one was found."""
    if not (free_fields := [field for field in inputs.fields if None in field.shape]):
        return [0, 0]
    working: list[int] = []
    failures: list[str] = []
    spent, largest, rate = 0, 0, 0.0  # the rate is the largest trial's bytes for each input value
    for size in dict.fromkeys(_FOR_LARGE_MODELS * is_large(graph) + _SIZES_TO_TRY):
        values = example_size(inputs.fields, size)
        if values > _LARGEST_EXAMPLE or values * rate > _TRIAL_BYTES:
            continue
        if size == 1 and len(free_fields) > 1:  # they would be broadcast, whatever sizes they must have
            continue
        cost, failure = _trial(graph, inputs, size)
        if failure:
            failures.append(failure)
        else:
            working.append(size)
        if values > largest:
            largest, rate = values, cost / values
        if len(working) == 2 or (spent := spent + cost) > _SEARCH_BYTES:
            break
    if not working:
        free = listing(f"{f.name} = {shape_text(f.shape)}" for f in free_fields)
        raise NoSizeFits(
            f"{(failures or ['its inputs are too large to make up'])[0]}. If that is because of the "
            f"sample's size, set model.input_shape to one example's, with a number for each any: {free}"
        )
    return [working[0], working[-1]]


def _trial(graph: ir.Graph, inputs: Inputs, size: int) -> tuple[int, str | None]:
    """How many bytes the model's values took at this size, and why it did not run, if it did not."""
    forget(graph)
    feed_samples(graph.inputs, inputs.fields, [(inputs.fixed_batch or 2, size)])
    cost = 0
    for node in graph:
        try:
            found = [trace(value) for value in node.outputs if value.name]
        except Misfit as misfit:
            return cost, str(misfit)
        cost += sum(getattr(each.samples[0], "nbytes", 0) for each in found if each.from_data)
        if cost > 2 * _TRIAL_BYTES:
            return cost, f"it takes over {2 * _TRIAL_BYTES / 2**30:g} GiB on a made-up sample"
    return cost, None
