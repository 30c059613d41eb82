"""Tell weights from constants. ONNX stores both as initializers, so this is partly a guess."""

import re
from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.graph.builder import Value
from fedort.preparation.refusal import Refusal
from fedort.preparation.weights.patterns import filter_kind, is_mask, is_position_table, is_uniform
from fedort.preparation.weights.provenance import declared_kind, folded_from, module_tensors, recorded_role
from fedort.preparation.weights.uses import Usage, Use, is_vector, layer_of

_MADE_UP_NAME = re.compile(r"val_\d+|.*(Const|/[xy]):0|p2o\.helper\.constant\.\d+|Constant@\d+")
_FOLDED_NAME = re.compile(r"(onnx::\w+_)?\d+")  # what TorchScript calls a value that it computed
_WEIGHT_NAME = re.compile(
    r"weight|bias|gamma|beta|kernel|coef|intercept|embed|token|ReadVariableOp|\.[wb]_\d+$", re.I
)
_BUFFER_NAME = re.compile(
    r"(.*[./_])?(mean|std|var|variance|pe|cos|sin|inv_freq|freqs|mask|eps|epsilon|window|buffer)(_cached?)?",
    re.I,
)
_RECORDED = {
    "weight": "a parameter in PyTorch",
    "frozen": "PyTorch gives it no gradient",
    "constant": "a buffer in PyTorch",
}


@dataclass
class Initializer:
    """One of the model's float initializers. The later steps settle its role."""

    value: Value
    uses: list[Use]
    role: str = ""  # "weight", "statistic" or "constant" at first
    reason: str = ""
    is_guess: bool = False  # neither the file nor the user says so

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def array(self) -> Array:
        return np.asarray(self.value.const_value.numpy())

    def become(self, role: str, reason: str) -> None:
        self.role, self.reason, self.is_guess = role, reason, False


Inventory = dict[str, Initializer]


class _Verdict(NamedTuple):
    role: str
    reason: str
    is_guess: bool = True


def take_inventory(model: ir.Model) -> Inventory:
    """The model's float initializers, each with a first role."""
    usage, kinds = Usage(model.graph), module_tensors(model.graph)
    inventory = {
        name: Initializer(value, usage.uses(value))
        for name, value in model.graph.initializers.items()
        if (tensor := value.const_value) is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size
    }
    formulas = {name: _formula(found) for name, found in inventory.items()}
    fixed_layers = {use.node for name, found in inventory.items() if formulas[name] for use in found.uses}
    judge = _Judge(
        fixed_layers,
        usage.raw_data(fixed_layers),
        by_torchscript=model.producer_name == "pytorch"
        and not any(key.startswith("pkg.") for key in model.graph.metadata_props),
    )
    for name, found in inventory.items():
        found.role, found.reason, found.is_guess = judge.verdict(found, formulas[name])
        if found.uses and (sources := folded_from(found.value)):
            _heed_sources(found, {name: kinds[name] for name in sources if name in kinds}, formulas[name])
        elif kinds and not formulas[name] and found.reason in ("a single number", "a mask"):
            found.is_guess = False  # the exporter lists the module's tensors, and this is none of them
        if found.role != "constant" and not np.isfinite(found.array).all():
            raise Refusal(f"initializer {name} holds NaN or infinity")
    return inventory


def _formula(found: Initializer) -> str | None:
    """What the values are, if a formula gave them."""
    kinds = {use.kind for use in found.uses}
    if recorded_role(found.value) == "weight" or not np.isfinite(found.array).all():
        return None
    if kinds and kinds <= {"embedding", "elementwise"} and is_position_table(found.array):
        return "a table of sines and cosines"
    return filter_kind(found.array) if kinds == {"kernel"} else None


def _is_zero_buffer(found: Initializer) -> bool:
    """Whether this bias is a buffer of zeros.

    BART and its kin add one to their logits. A layer's own bias has one axis, and keeps its name.
    """
    is_marked = bool(_FOLDED_NAME.fullmatch(found.name)) or found.name.endswith("final_logits_bias")
    return is_marked and found.array.ndim == 2 and not found.array.any()


def _is_folded_literal(found: Initializer) -> bool:
    """Whether this number was a literal in the model's code.

    A round number without a name of its own. A folded parameter would have a long tail of digits.
    """
    number = found.array.item()
    return bool(_FOLDED_NAME.fullmatch(found.name) and np.float32(f"{number:.3g}") == number)


def _heed_sources(found: Initializer, sources: dict[str, str], formula: str | None) -> None:
    """Correct a judgement by the module's tensors from which the exporter computed this one."""
    parameter = next((name for name, kind in sources.items() if kind == "PARAMETER"), None)
    if found.role == "weight" and not parameter and (sources or is_uniform(found.array)):
        found.become("constant", "computed by the exporter from constants")
    elif found.role == "constant" and parameter:  # perhaps from its shape alone
        found.reason = formula or f"{found.reason}, but computed from {parameter}"
        found.is_guess = True
    elif found.role == "constant" or parameter:
        found.is_guess = False


@dataclass(frozen=True)
class _Judge:
    """Chooses an initializer's first role from its record, uses, name and values."""

    fixed_layers: Container[ir.Node]  # those whose kernel a formula gave
    raw_data: Container[Value]  # data that has met no other layer yet
    by_torchscript: bool  # it keeps literals in Constant nodes, so its initializers are mostly weights

    def verdict(self, found: Initializer, formula: str | None) -> _Verdict:
        declared = declared_kind(found.value)
        if not found.uses:
            return _Verdict("constant", "a setting", False)
        if any(use.kind in ("mean", "variance") for use in found.uses):
            return _Verdict("statistic", "BatchNorm's running statistics", False)
        if (role := recorded_role(found.value)) in _RECORDED:
            return _Verdict(role, _RECORDED[role], False)
        if declared not in (None, "PARAMETER"):
            return _Verdict("constant", "a buffer in PyTorch", False)
        if formula:  # the exporter's record does not say which parameters were frozen
            return _Verdict("constant", formula)
        if declared:
            return _Verdict("weight", "a parameter in PyTorch", False)
        if use := next((use for use in found.uses if use.kind != "elementwise" and use.direct), None):
            return self._in_layer(found, use)
        return self._elsewhere(found)

    def _in_layer(self, found: Initializer, use: Use) -> _Verdict:
        array, place = found.array, f"{use.node.op_type} {use.kind}"
        named = bool(_WEIGHT_NAME.search(found.name))
        if use.kind == "bias" and layer_of(use) in self.fixed_layers and not array.any():
            return _Verdict("constant", "the zero bias of a fixed filter")
        if use.kind == "bias" and use.node.op_type == "Add" and _is_zero_buffer(found):
            return _Verdict("constant", "a buffer of zeros")
        if named:  # an exporter names a tensor after the layer's own attribute
            return _Verdict("weight", place, False)
        if use.kind in ("scale", "shift", "bias") and is_uniform(array):
            if _MADE_UP_NAME.fullmatch(found.name) or use.node.op_type == "LSTM":
                return _Verdict("constant", f"a placeholder for a {place}")
        elif use.kind in ("kernel", "embedding", "bias") and (
            is_mask(array) or _BUFFER_NAME.fullmatch(found.name)
        ):
            return _Verdict("constant", f"a fixed {place}")
        return _Verdict("weight", place)

    def _elsewhere(self, found: Initializer) -> _Verdict:
        array, uses = found.array, found.uses
        if is_mask(array):
            return _Verdict("constant", "a mask")
        if array.size > 1 and any(use.follows_norm for use in uses) and is_vector(found.value):
            return _Verdict("weight", "scales or shifts a normalization", not _WEIGHT_NAME.search(found.name))
        if _BUFFER_NAME.fullmatch(found.name):
            return _Verdict("constant", "named like a buffer")
        if _WEIGHT_NAME.search(found.name):
            return _Verdict("weight", "named like a weight")
        if array.size == 1 and (not self.by_torchscript or _is_folded_literal(found)):
            return _Verdict("constant", "a single number")
        is_count = array.size == 1 and not any(use.direct for use in uses)
        if (is_vector(found.value) or is_count) and all(self._rescales_input(use) for use in uses):
            return _Verdict("constant", "rescales the input")
        if _MADE_UP_NAME.fullmatch(found.name) if is_uniform(array) else np.array_equal(array, array.round()):
            return _Verdict("constant", "computed by the exporter")
        return _Verdict("weight", f"an operand of {uses[0].node.op_type}")

    def _rescales_input(self, use: Use) -> bool:
        """Whether this use scales or shifts the raw input.

        A standard deviation may be worked out in the graph, from a variance and a count.
        """
        is_scaling = use.kind == "elementwise" and (use.direct or use.node.op_type in ("Div", "Sub"))
        return is_scaling and use.other in self.raw_data
