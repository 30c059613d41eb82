"""Low-rank adaptation (Hu et al. 2022): W stays frozen, and W + (α/r)·left·right is used in its place."""

import numpy as np
import onnx_ir as ir

from fedort.config.settings import Lora
from fedort.core.randomness import generator
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe
from fedort.graph.structure import add_initializer, prune, redirect, replace, unused_name
from fedort.preparation.passes.modes import TRAINS
from fedort.preparation.passes.transposed_linear import transposed_linear
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.initialization import uniform
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.preparation.weights.selection import matching
from fedort.store.bundle import LowRank

_ALL_LINEAR = "all-linear"  # as in PEFT: every linear layer but the last


def choose_targets(inventory: Inventory, lora: Lora) -> list[Initializer]:
    """The weights to adapt: matrices of MatMul and Gemm that are neither trained in full nor frozen."""
    named = matching(inventory, (glob for glob in lora.targets if glob != _ALL_LINEAR), "lora.targets")
    if _ALL_LINEAR in lora.targets:
        named += [entry for entry in inventory.values() if entry not in named and not _is_head(entry)]
    targets = [
        entry
        for entry in named
        if entry.role == "frozen"
        and entry.reason != "model.freeze"
        and entry.array.ndim == 2
        and any(
            use.direct and use.kind == "kernel" and use.node.op_type in ("MatMul", "Gemm")
            for use in entry.uses
        )
    ]
    if not targets:
        raise Refusal(
            "model.lora: its targets include no MatMul or Gemm weight that is free to adapt; "
            "target one that is in neither model.train nor model.freeze"
        )
    for entry in targets:
        entry.become("adapted", f"LoRA of rank {lora.rank}")
    return targets


def _is_head(entry: Initializer) -> bool:
    is_named_so = entry.name.split(".")[0] in ("lm_head", "classifier", "score")
    return is_named_so or any(use.kind == "embedding" for use in entry.uses)


def apply_lora(
    graph: ir.Graph, inventory: Inventory, targets: list[Initializer], lora: Lora, seed: int
) -> list[LowRank]:
    recipes, scale = [], (lora.alpha or lora.rank) / lora.rank
    flipped = {use.node for entry in targets for use in entry.uses if use.operand is not entry.value}
    if transposed_linear(graph, only=flipped):
        prune(graph)
    for entry in targets:
        rows, columns = entry.array.shape
        random = generator(seed, "lora", entry.name)
        # The factor that meets the input is random and the other is zero, so training starts from W itself.
        if any(use.operand is entry.value and not attribute(use.node, "transB") for use in entry.uses):
            factors = {
                "lora_A": uniform(random, (rows, lora.rank), rows),
                "lora_B": np.zeros((lora.rank, columns), np.float32),
            }
        else:
            factors = {
                "lora_B": np.zeros((rows, lora.rank), np.float32),
                "lora_A": uniform(random, (lora.rank, columns), columns),
            }
        left, right = (
            add_initializer(graph, unused_name(graph, f"{entry.name}.{k}"), a) for k, a in factors.items()
        )
        for kind, factor in zip(factors, (left, right), strict=True):
            role = "frozen" if lora.freeze_a and kind == "lora_A" else "weight"
            inventory[factor.name] = Initializer(factor, entry.uses, role, f"adapts {entry.name}")
        _adapt(graph, entry.value, left, right, scale, lora.dropout)
        recipes.append(LowRank(entry.name, left.name, right.name, scale))
    return recipes


def _adapt(graph: ir.Graph, weight: Value, left: Value, right: Value, scale: float, dropout: float) -> None:
    """Add the low-rank factors to a weight's uses.

    Where the weight multiplies the input, send the input through the thin factors: it is far cheaper.
    """
    others = []
    for node, at in weight.uses():
        if at != 1 or node.op_type not in ("MatMul", "Gemm") or node.graph is not graph:
            others.append((node, at))
            continue
        x, flip = node.inputs[0], attribute(node, "transB", 0)
        with building(graph, describe(node)):
            if dropout:
                (x := op.Dropout(x, float(dropout))).producer().meta[TRAINS] = True
            if node.op_type == "MatMul":
                change = op.MatMul(op.MatMul(x, left) * scale, right)
            else:
                first, second = (right, left) if flip else (left, right)
                thin = op.Gemm(x, first, transA=attribute(node, "transA", 0), transB=flip)
                change = op.Gemm(thin, second, transB=flip, alpha=scale * attribute(node, "alpha", 1.0))
            total = op(node.op_type, *node.inputs, **node.attributes) + change
        replace(node.outputs[0], total)
    with building(graph):
        redirect(others, weight + op.MatMul(left, right) * scale)
