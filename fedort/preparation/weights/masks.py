"""Train only chosen elements of a weight.

The free elements become a vector of their own, which the graph scatters into the fixed rest. So no optimizer
or strategy can touch the others, and they never travel.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.core.errors import InputError, shape_text, suggestion
from fedort.data.formats.npz import Npz
from fedort.graph.builder import op
from fedort.graph.nodes import building
from fedort.graph.structure import add_initializer, redirect, unused_name
from fedort.preparation.weights.provenance import PADDING_ROW
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.store.bundle import Scatter


def read_masks(path: Path, inventory: Inventory) -> dict[str, Array]:
    """The masks in an .npz file, by weight. True marks an element that trains."""
    masks = {}
    for name, mask in Npz(path).items():
        if name not in inventory:
            raise InputError(
                f"{path}: the model has no float initializer {name}; {suggestion(name, inventory)}"
            )
        entry = inventory[name]
        if entry.role != "weight":
            raise InputError(f"{path}: {name} cannot be masked, since it is {entry.role} ({entry.reason})")
        if mask.dtype.kind not in "biuf" or not np.isin(mask, (0, 1)).all():
            raise InputError(f"{path}: array {name} must hold only true (trains) and false (stays as it is)")
        if mask.shape != entry.array.shape:
            shapes = f"{shape_text(mask.shape)}, and the weight {shape_text(entry.array.shape)}"
            raise InputError(f"{path}: array {name} has shape {shapes}")
        masks[name] = mask.astype(bool)
    return masks


def single_bias_masks(inventory: Inventory) -> dict[str, Array]:
    """Masks that hold the second bias of Keras's recurrent layers at zero.

    Keras's recurrent layers have one bias where ONNX has two. Training both would double its steps.
    """
    masks = {}
    for name, entry in inventory.items():
        array = entry.array
        recurrent = any(u.kind == "bias" and u.node.op_type in ("RNN", "GRU", "LSTM") for u in entry.uses)
        if entry.role == "weight" and recurrent and array.ndim == 2:
            first_half = np.broadcast_to(np.arange(array.shape[1]) < array.shape[1] // 2, array.shape)
            if array[first_half].any() and not array[~first_half].any():
                masks[name] = first_half
    return masks


def padding_masks(inventory: Inventory) -> dict[str, Array]:
    """Masks that hold the row of an embedding's `padding_idx`, unless another layer shares the table."""
    masks = {}
    for name, entry in inventory.items():
        row = entry.value.metadata_props.get(PADDING_ROW)
        if row and entry.role == "weight" and all(use.kind == "embedding" for use in entry.uses):
            masks[name] = np.ones(entry.array.shape, bool)
            masks[name][int(row)] = False
    return masks


def apply_masks(graph: ir.Graph, inventory: Inventory, masks: Mapping[str, Array]) -> dict[Scatter, Array]:
    """Make each weight's free elements a parameter. Returns each recipe with its flat places."""
    applied = {}
    for name, mask in masks.items():
        entry, places = inventory[name], np.flatnonzero(mask)
        if not len(places):
            entry.become("frozen", "its mask leaves nothing free")
        elif len(places) < mask.size:
            free = add_initializer(graph, unused_name(graph, f"{name}.free"), entry.array.ravel()[places])
            readers = entry.value.uses()
            with building(graph):
                whole = op.ScatterElements(op.Reshape(entry.value, [-1]), places, free)
                redirect(readers, op.Reshape(whole, mask.shape))
            entry.become("masked", f"{len(places):,} of {mask.size:,} elements train, as {free.name}")
            inventory[free.name] = Initializer(free, entry.uses, "weight", f"the free elements of {name}")
            applied[Scatter(name, free.name)] = places
    return applied
