"""A graph's other forms, which compute the same more quickly on a CPU, and more slowly on a GPU."""

from collections import Counter
from dataclasses import dataclass

import onnx_ir as ir

from fedort.core.manifest import Manifest
from fedort.engine import kernels
from fedort.graph.builder import KERNELS
from fedort.graph.structure import cloned
from fedort.preparation import lowering
from fedort.preparation.native import dense, fusion, normalization, pointwise, recurrent, rows, windows
from fedort.preparation.passes.pooled_conv import pooled_conv
from fedort.preparation.passes.spectral_conv import spectral_conv
from fedort.preparation.passes.winograd_conv import winograd_conv
from fedort.store.bundle import Form

FOR_BOTH = [pooled_conv, spectral_conv]  # where these apply, they also beat the native kernels
FOR_CPU = [winograd_conv]
NATIVE_LAYERS = [
    windows.conv,
    dense.linear,
    recurrent.recurrent,
    normalization.layer_norm,
    rows.cross_entropy,
]


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    log: dict[str, int]


def forms_of(model: ir.Model, manifest: Manifest) -> dict[Form, Rewritten]:
    """The forms that differ from the model, and that this machine can check."""
    names, forms = {weight.name for weight in manifest.trainable}, dict[Form, Rewritten]()

    def weights(copy: ir.Model) -> list[ir.Value]:
        return [value for value in copy.graph.inputs if value.name in names]

    cpu, log = cloned(model), Counter[str]()
    lowering.rewrite_gradient_path(FOR_BOTH, cpu.graph, weights(cpu), log)
    if kernels.library():
        native, own = cloned(cpu), Counter[str]()
        native.opset_imports[KERNELS] = 1
        lowering.rewrite_gradient_path(NATIVE_LAYERS, native.graph, weights(native), own)
        if own[windows.conv.summary]:
            lowering.apply([fusion.follow_layout, fusion.fuse], native.graph, Counter())
        lowering.rewrite_gradient_path([pointwise.pointwise], native.graph, weights(native), own)
        if own.total():
            forms["native"] = Rewritten(native, dict(log + own))
    lowering.rewrite_gradient_path(FOR_CPU, cpu.graph, weights(cpu), log)
    return forms | ({"cpu": Rewritten(cpu, dict(+log))} if log.total() else {})
