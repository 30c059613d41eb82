"""Low-rank adaptation (Hu et al. 2022): W stays frozen, and W + (α/r)·left·right is used in its place."""

import numpy as np
import onnx_ir as ir

from fedort.config.settings import Lora
from fedort.core.randomness import generator
from fedort.graph.builder import Value, op
from fedort.graph.nodes import attribute, building, describe
from fedort.graph.structure import add_initializer, redirect, replace, unused_name
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.initialization import uniform
from fedort.preparation.weights.roles import Initializer, Inventory
from fedort.preparation.weights.selection import matching
from fedort.store.bundle import LowRank


def choose_targets(inventory: Inventory, lora: Lora) -> list[Initializer]:
    """The weights to adapt: matrices of MatMul and Gemm that are neither trained in full nor frozen."""
    targets = [
        entry
        for entry in matching(inventory, lora.targets, "lora.targets")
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


def apply_lora(
    graph: ir.Graph, inventory: Inventory, targets: list[Initializer], lora: Lora, seed: int
) -> list[LowRank]:
    recipes, scale = [], (lora.alpha or lora.rank) / lora.rank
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
        for factor in (left, right):
            inventory[factor.name] = Initializer(factor, entry.uses, "weight", f"adapts {entry.name}")
        _adapt(graph, entry.value, left, right, scale)
        recipes.append(LowRank(entry.name, left.name, right.name, scale))
    return recipes


def _adapt(graph: ir.Graph, weight: Value, left: Value, right: Value, scale: float) -> None:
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
