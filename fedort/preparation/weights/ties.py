"""Weights that are one tensor in the original framework and two in the file."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from fedort.config.settings import ModelSettings
from fedort.core.errors import shape_text, suggestion
from fedort.graph.builder import op
from fedort.graph.nodes import building
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.preparation.weights.selection import matching
from fedort.store.bundle import Copy


def find_ties(inventory: Inventory, settings: ModelSettings) -> list[Copy]:
    """The user's ties, and then matrices that are each other's transpose, which chance does not produce."""
    if any(len(group) < 2 for group in settings.tie or ()):
        raise Refusal('model.tie holds lists of two or more names, as in [["embed.weight", "out.weight"]]')
    ties = [_declared(inventory, group[0], name) for group in settings.tie or () for name in group[1:]]
    taken = {name for tie in ties for name in (tie.initializer, tie.source)}
    if len({tie.initializer for tie in ties}) < len(ties) or {t.source for t in ties} & {
        t.initializer for t in ties
    }:
        raise Refusal("model.tie: put weights that belong together in one list, and name each only once")
    taken |= {entry.name for entry in matching(inventory, settings.untie or (), "untie")}

    matrices = [
        e for e in inventory.values() if e.role == "weight" and e.array.ndim == 2 and e.name not in taken
    ]
    # A transpose has the same diagonal, so only matrices that share one need comparing.
    alike: defaultdict[tuple[object, ...], list[Initializer]] = defaultdict(list)
    for entry in sorted(matrices, key=lambda e: e.name.startswith(("onnx::", "val_"))):  # real names lead
        diagonal = (array := entry.array).diagonal().tobytes()
        twin = next((e for e in alike[array.shape[::-1], diagonal] if np.array_equal(e.array.T, array)), None)
        if twin and array.min() != array.max() and not np.array_equal(array, array.T):
            ties.append(Copy(entry.name, twin.name, transposed=True))
        else:
            alike[array.shape, diagonal].append(entry)
    return ties


def _declared(inventory: Inventory, source: str, copy: str) -> Copy:
    for name in (source, copy):
        if name not in inventory:
            raise Refusal(f"model.tie: there is no float initializer {name}; {suggestion(name, inventory)}")
    a, b = inventory[source].array, inventory[copy].array
    if b.shape not in (a.shape, a.T.shape):
        raise Refusal(f"model.tie: {source} is {shape_text(a.shape)} and {copy} is {shape_text(b.shape)}")
    transposed = a.shape != b.shape or (np.array_equal(a.T, b) and not np.array_equal(a, b))
    return Copy(copy, source, transposed)


def tie_roles(inventory: Inventory, ties: list[Copy], settings: ModelSettings) -> None:
    """Give tied weights their roles. A glob that names either twin speaks for both."""
    declared = {name for group in settings.tie or () for name in group}
    for tie in ties:
        source, copy = inventory[tie.source], inventory[tie.initializer]
        if copy.reason == "model.freeze" or (
            copy.reason == "model.train" and source.reason != "model.freeze"
        ):
            source.become(copy.role, copy.reason)
        copy.become("tied", f"{'the transpose' if tie.transposed else 'a copy'} of {tie.source}")
        copy.is_guess = copy.name not in declared


def apply_ties(graph: ir.Graph, inventory: Inventory, ties: list[Copy]) -> None:
    with building(graph):
        for tie in ties:
            source = inventory[tie.source].value
            inventory[tie.initializer].value.replace_all_uses_with(
                op.Transpose(source) if tie.transposed else source
            )
