"""Train as one the values that an exporter's constant folding repeated.

An embedding looked up at fixed indices, such as BERT's token types or a table of relative positions, is
stored as the result of that lookup, often once for each example of a fixed batch. The distinct vectors
become the parameter, and the graph looks them up again.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.core.arrays import Array
from fedort.graph.builder import op
from fedort.graph.nodes import building
from fedort.graph.structure import add_initializer, redirect, unused_name
from fedort.preparation.weights.patterns import is_uniform
from fedort.preparation.weights.provenance import folded_from
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.preparation.weights.selection import matching
from fedort.store.bundle import Scatter

_MOST_DISTINCT = 0.75  # of a tensor's values. In 16 bits, a few short vectors are equal by chance


def find_repeats(inventory: Inventory, settings: ModelSettings) -> dict[str, Array]:
    """The weights with repeated values, each with the number of the distinct value at every element."""
    left_alone = {entry.name for entry in matching(inventory, settings.untie or (), "untie")}
    left_alone |= {name for group in settings.tie or () for name in group}
    found = {
        name: _numbering(entry.array)
        for name, entry in inventory.items()
        if name not in left_alone and _may_repeat(entry)
    }
    return {name: numbers for name, numbers in found.items() if numbers.max() < _MOST_DISTINCT * numbers.size}


def apply_repeats(
    graph: ir.Graph, inventory: Inventory, repeats: Mapping[str, Array]
) -> dict[Scatter, Array]:
    """Make each weight's distinct values a parameter.

    Returns each recipe with its flat places, over which the export writes the values again and again.
    """
    applied = {}
    for name, numbers in repeats.items():
        if (entry := inventory[name]).role != "weight":
            continue
        counts, order = np.bincount(numbers.ravel()), np.argsort(numbers, axis=None, kind="stable")
        places = order[np.cumsum(counts) - counts + np.arange(counts.max())[:, None] % counts]
        distinct = add_initializer(
            graph, unused_name(graph, f"{name}.distinct"), entry.array.ravel()[places[0]]
        )
        readers = entry.value.uses()
        with building(graph):
            redirect(readers, op.Gather(distinct, numbers))
        entry.become("tied", "the exporter repeated its values")
        entry.is_guess = True
        inventory[distinct.name] = Initializer(
            distinct, entry.uses, "weight", f"the distinct values of {name}"
        )
        applied[Scatter(name, distinct.name)] = places.ravel()
    return applied


def _may_repeat(entry: Initializer) -> bool:
    """Whether this may be a folded lookup. A matrix is not, as its equal rows are likely pruned ones."""
    is_folded = entry.name.startswith("onnx::") or bool(folded_from(entry.value))
    is_operand = all(use.kind == "elementwise" or use.node.op_type == "MatMul" for use in entry.uses)
    is_stack = entry.array.ndim > 2 and not is_uniform(entry.array)
    return entry.role == "weight" and is_folded and is_operand and is_stack


def _numbering(array: Array) -> Array:
    """Number each element by the distinct value that it holds.

    Go by whole vectors, along the axis that gives the fewest: single numbers can be equal by chance.
    """

    def along(axis: int) -> Array:
        vectors, length = np.moveaxis(array, axis, -1), array.shape[axis]
        _, which = np.unique(vectors.reshape(-1, length), axis=0, return_inverse=True)
        numbers: Array = which.reshape(-1, 1) * length + np.arange(length)
        return np.moveaxis(numbers.reshape(vectors.shape), -1, axis)

    numberings = [along(axis) for axis, size in enumerate(array.shape) if size > 1]
    fewest: Array = min(numberings, key=lambda numbers: int(numbers.max()))
    return fewest
