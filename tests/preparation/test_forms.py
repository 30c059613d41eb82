"""A graph's quicker forms are made where they apply, and compute what the portable graph does."""

import dataclasses

import numpy as np
import onnx
import pytest

import fedort
from fedort.preparation import forms
from fedort.preparation.native import windows
from fedort.preparation.passes.winograd_conv import _transforms, winograd_conv
from tests.support.bundles import randn
from tests.support.graphs import Case, N, assert_close, parse, prepare

SMALL = ({N: 2},)
CONV = "c = Conv<pads=[1, 1, 1, 1]>(x, w) "
GROUP_NORM = """r = Reshape(c, [0, 2, -1]) n = InstanceNormalization(r, [1.0, 1.5], [0.0, 0.5]) s = Shape(c)
    u = Reshape(n, s) m = Mul(u, scale) a = Add(m, shift) t = Add(a, x) y = Relu(t)"""
PER_CHANNEL = {"scale": (4, 1, 1), "shift": (4, 1, 1)}


def native_operators(bundle):
    nodes = onnx.load(bundle.folder / "native_eval_model.onnx", load_external_data=False).graph.node
    return [("native " if node.domain else "") + node.op_type for node in nodes]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("body", "weights", "gone"),
    [
        (GROUP_NORM, PER_CHANNEL, {"InstanceNormalization", "Relu"}),
        ("m = Mul(c, scale) a = Add(m, shift) y = Clip(a, -0.5, 0.7)", PER_CHANNEL, {"Clip"}),
        (
            "r = Relu(c) p = MaxPool<kernel_shape=[2, 2]>(r) y = AveragePool<kernel_shape=[2, 1]>(p)",
            {},
            {"MaxPool", "AveragePool"},
        ),
        (
            "g = GlobalAveragePool(c) s = Sigmoid(g) m = Mul(c, s) "
            "j = Concat<axis=1>(m, c) y = Pad(j, [0, 1, 0, 2, 0, 0, 1, 0])",
            {},
            set(),
        ),
    ],
    ids=["group norm", "frozen norm", "pooling", "excitation"],
)
def test_a_network_keeps_its_channels_last_from_end_to_end(body, weights, gone, tmp_path):
    case = Case(CONV + body, (N, 4, 3, 2), {"w": (4, 4, 3, 3)} | weights, sizes=SMALL)
    bundle = case.check(tmp_path)
    nodes = onnx.load(bundle.folder / "native_eval_model.onnx", load_external_data=False).graph.node
    large = [n for n in nodes if n.op_type == "Transpose" and n.attribute[0].ints == [0, 3, 1, 2]]
    assert len(large) == 1 and not {"Conv", *gone} & set(native_operators(bundle))


def gradients_with_and_without(bundle, x, monkeypatch, form):
    """The gradients from one form, and from the portable graph."""
    found = []
    for forms_to_use in (form,), ():
        monkeypatch.setattr("fedort.engine.compute.Compute.forms", forms_to_use)
        trainer = fedort.Trainer(bundle.folder, engine="portable")
        trainer.backward({"x": x})
        found.append(dict(trainer.gradients))
    assert any(not np.array_equal(found[0][name], found[1][name]) for name in found[0])
    return found


@pytest.mark.kernels
@pytest.mark.parametrize(
    "activation",
    [
        "y = Gelu(h)",
        'y = Gelu<approximate="tanh">(h)',
        "d = Div(h, 1.4142) e = Erf(d) a = Add(e, 1.0) m = Mul(h, a) y = Mul(m, 0.5)",
        "p = Pow(h, 3.0) a = Sub(1.0, p) t = Tanh(a) y = Mul(t, h)",
        "s = Sigmoid(h) m = Mul(h, s) y = Clip(m, -0.2, 1.0)",
        "a = HardSwish(h) b = HardSigmoid<alpha=0.3>(h) y = Add(a, b)",
    ],
)
def test_an_activation_is_one_kernel_however_it_is_spelled(activation, tmp_path, monkeypatch):
    bundle = prepare(parse(f"h = MatMul(x, w) {activation}", {"x": (N, 9, 5)}, {"w": (5, 100)}), tmp_path)
    assert native_operators(bundle)[:3] == ["MatMul", "native Pointwise", "Reshape"]
    ours, plain = gradients_with_and_without(bundle, randn(3, 9, 5), monkeypatch, "native")
    assert_close(ours["w"], plain["w"])


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        ("t = Transpose(w) p = MatMul(x, t) y = Add(b, p)", (100, 5)),
        ("p = MatMul(x, w) y = Add(p, b)", (5, 100)),
    ],
)
def test_a_linear_layer_on_a_sequence_is_one_product(layer, shape, tmp_path):
    bundle = Case(layer, (N, 9, 5), {"w": shape, "b": (100,)}, sizes=SMALL).check(tmp_path)
    assert "Gemm" in (nodes := native_operators(bundle)) and not {"MatMul", "Transpose"} & set(nodes)


@pytest.mark.parametrize("side", [2, 4])
def test_winograd_s_matrices_make_a_correlation(side):
    (image, kernel, inverse), x, w = _transforms(side), randn(side + 2), randn(3)
    np.testing.assert_allclose(inverse @ ((image @ x) * (kernel @ w)), np.correlate(x, w), atol=3e-6)


@pytest.mark.parametrize(("pads", "image"), [([1, 0, 2, 1], (64, 11, 9)), ([1, 1, 1, 1], (64, 6, 6))])
def test_winograd_s_method_in_standard_operators(pads, image, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDORT_KERNELS", "0")
    weights = {"shift": (64, 1, 1), "w": (48, 64, 3, 3), "b": (48,)}
    model = parse(f"s = Add(x, shift) y = Conv<pads={pads}>(s, w, b)", {"x": (N, *image)}, weights)
    index = (bundle := prepare(model, tmp_path, train=tuple(weights))).index
    assert index.rewrites[winograd_conv.summary] == 1 and not any("native" in name for name in index.files)
    ours, plain = gradients_with_and_without(bundle, randn(2, *image), monkeypatch, "cpu")
    for name in weights:
        assert_close(ours[name], plain[name], name)


@pytest.mark.kernels
def test_a_native_form_that_is_wrong_is_left_out(tmp_path, monkeypatch):
    wrong = dataclasses.replace(windows.conv, change=lambda node: windows.conv.change(node) * 1.01)
    monkeypatch.setattr(forms, "NATIVE_LAYERS", [wrong])
    index = prepare(parse(CONV + "y = Relu(c)", {"x": (N, 4, 5, 5)}, {"w": (4, 4, 3, 3)}), tmp_path).index
    assert windows.conv.summary not in index.rewrites and not any("native" in name for name in index.files)
