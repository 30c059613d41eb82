"""Operators whose form or meaning changed between opsets, each against its equivalent in opset 21."""

import numpy as np
import onnx
import pytest

import fedort
from fedort.core.errors import InputError
from tests.support.graphs import Case, N, assert_close, draw, parse, prepare

NEWEST = onnx.defs.onnx_opset_version()
FLAT = "f = Flatten(a) g = {}(f) s = Shape(a) y = Reshape(g, s)"
LINEAR = 'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(a, "", [1.0, 1.0, 2.0, 1.5])'
NEAREST = 'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(a, "", {})'
GRID = "grid = Transpose<perm=[0, 2, 3, 1]>(a) y = GridSample"
CHANGES = [
    (7, "y = Clip<min=-0.2, max=0.3>(a)", "y = Clip(a, -0.2, 0.3)"),
    (10, "y = Clip<max=0.3>(a)", "y = Min(a, 0.3)"),
    (10, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5>(a)", "y = Pad(a, [0, 0, 1, 0, 0, 0, 0, 2], 1.5)"),
    (
        7,
        'y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 1], mode="edge">(a)',
        'y = Pad<mode="edge">(a, [0, 0, 1, 0, 0, 0, 0, 1])',
    ),
    (9, "y = Slice<starts=[1], ends=[9], axes=[2]>(a)", "y = Slice(a, [1], [9], [2])"),
    (9, "y = Slice<starts=[0, 1], ends=[99, 2]>(a)", "y = Slice(a, [1], [2], [1])"),
    (9, "y, i = TopK<k=2>(a)", "y, i = TopK(a, [2])"),
    (12, "b, y = Split<axis=3, split=[1, 3]>(a)", "y = Slice(a, [1], [4], [3])"),
    (17, "b, y = Split<axis=3>(a)", "y = Slice(a, [2], [4], [3])"),
    (12, "b = Unsqueeze<axes=[1, 3]>(a) y = Squeeze<axes=[1]>(b)", "y = Identity(a)"),
    (12, "y = ReduceSum<axes=[1, -1]>(a)", "y = ReduceSum(a, [1, -1])"),
    *((17, f"y = Reduce{kind}<axes=[2]>(a)", f"y = Reduce{kind}(a, [2])") for kind in ("Mean", "Max", "L2")),
    (17, "y = ReduceLogSumExp(a)", "y = ReduceLogSumExp(a)"),
    *((12, f"y = {name}(a)", FLAT.format(name)) for name in ("Softmax", "LogSoftmax")),
    (12, "h = Hardmax(a) y = Mul(a, h)", FLAT.format("Hardmax").replace("y =", "h =") + " y = Mul(a, h)"),
    (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(a)', LINEAR),
    (9, "y = Upsample(a, [1.0, 1.0, 2.0, 1.5])", NEAREST.format([1.0, 1.0, 2.0, 1.5])),
    (10, 'y = Resize<mode="linear">(a, [1.0, 1.0, 2.0, 1.5])', LINEAR),
    (
        10,
        "y = Resize(a, [1.0, 1.0, 0.7, 0.6])",  # which rounds up where it shrinks
        NEAREST.format([1.0, 1.0, 0.7, 0.6]).replace("floor", "ceil"),
    ),
    (
        11,
        'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">'
        "(a, [0.0], [1.0, 1.0, 2.0, 1.0])",
        "y = Gather<axis=2>(a, [0, 0, 1, 1, 2, 2])",
    ),
    (
        9,
        "y = Scatter<axis=3>(a, [[[[2]]]], [[[[5.0]]]])",
        "y = ScatterElements<axis=3>(a, [[[[2]]]], [[[[5.0]]]])",
    ),
    (16, f'{GRID}<mode="bicubic">(a, grid)', f'{GRID}<mode="cubic">(a, grid)'),
    (
        7,
        "y = BatchNormalization<spatial=1>(a, [1.0, 2.0], [0.0, 1.0], [0.1, 0.2], [0.5, 2.0])",
        "y = BatchNormalization(a, [1.0, 2.0], [0.0, 1.0], [0.1, 0.2], [0.5, 2.0])",
    ),
    (
        28,
        'b = Pad(a, [0, 0, 0, 0, 0, 0, 1, 0]) y = SpaceToDepth<blocksize=2, mode="CRD">(b)',
        "b = Pad(a, [0, 0, 0, 0, 0, 0, 1, 0]) c = Reshape(b, [0, 2, 2, 2, 2, 2]) "
        "y = Transpose<perm=[0, 1, 3, 5, 2, 4]>(c)",
    ),
    (
        8,
        "y = ImageScaler<scale=0.5, bias=[1.0, -2.0]>(a)",
        "b = Mul(a, 0.5) y = Add(b, [[[1.0]], [[-2.0]]])",
    ),
    (7, "y = Crop<border=[1, 0, 0, 1]>(a)", "y = Slice(a, [0, 1], [2, 4], [2, 3])"),
    (7, "y = Crop<border=[1, 1, 0, 0], scale=[1, 2]>(a)", "y = Slice(a, [1, 1], [2, 3], [2, 3])"),
    (7, "y = Affine<alpha=2.0, beta=0.5>(a)", "b = Mul(a, 2.0) y = Add(b, 0.5)"),
    (7, "y = ScaledTanh<alpha=2.0, beta=0.5>(a)", "b = Mul(a, 0.5) c = Tanh(b) y = Mul(c, 2.0)"),
    (7, "y = ParametricSoftplus<alpha=2.0, beta=0.5>(a)", "b = Mul(a, 0.5) c = Softplus(b) y = Mul(c, 2.0)"),
    (9, "y = DynamicSlice(a, [1], [3], [3])", "y = Slice(a, [1], [3], [3])"),
    (29, "b = Abs(a) y = Log1p(b)", "b = Abs(a) c = Add(b, 1.0) y = Log(c)"),
    (29, "y = Expm1(a)", "b = Exp(a) y = Sub(b, 1.0)"),
]


@pytest.mark.parametrize(("opset", "body", "same_as"), [c for c in CHANGES if c[0] <= NEWEST])
def test_changed_operator(opset, body, same_as, tmp_path):
    start = "a = Mul(x, w) "
    Case(start + body, (N, 2, 3, 4), {"w": (3, 4)}, opset, start + same_as, ({N: 2},)).check(tmp_path)


@pytest.mark.parametrize("opset", range(7, NEWEST + 1))
def test_a_small_network_in_every_opset(opset, tmp_path):
    body = """c = Conv(x, k) r = Relu(c) p = MaxPool<kernel_shape=[2]>(r) f = Flatten(p) g = Gemm(f, w, b)
        y = LogSoftmax(g)"""
    weights = {"k": (2, 1, 2), "w": (2, 3), "b": (3,)}
    Case(body, (N, 1, 3), weights, opset, body, ({N: 2},)).check(tmp_path)


EARLY = [
    (6, "y = Add<broadcast=1, axis=1>(x, w)", "u = Reshape(w, [3, 1, 1]) y = Add(x, u)"),
    (6, "y = Mul<broadcast=1, axis=2>(x, w)", "u = Reshape(w, [3, 1]) y = Mul(x, u)"),
    (6, "y = Sub<broadcast=1>(x, w)", "y = Sub(x, w)"),
    (6, "y = PRelu(x, w)", "u = Reshape(w, [3, 1, 1]) y = PRelu(x, u)"),
    (
        6,
        "y = BatchNormalization<is_test=1>(x, w, w, [0.1, 0.2, 0.3], [1.0, 2.0, 3.0])",
        "y = BatchNormalization(x, w, w, [0.1, 0.2, 0.3], [1.0, 2.0, 3.0])",
    ),
    (
        1,
        """r = Reshape<shape=[0, 3, 9]>(x) t = Tanh<consumed_inputs=[0]>(r) c = Concat(t, r)
        f = Cast<to="FLOAT">(c) s = Reshape<shape=[0, 3, 18]>(f) y = Mul<broadcast=1, axis=1>(s, w)""",
        """r = Reshape(x, [0, 3, 9]) t = Tanh(r) c = Concat<axis=1>(t, r)
        s = Reshape(c, [0, 3, 18]) u = Reshape(w, [3, 1]) y = Mul(s, u)""",
    ),
]


@pytest.mark.parametrize(("opset", "body", "same_as"), EARLY)
def test_an_opset_below_7_trains_and_its_export_runs(opset, body, same_as, tmp_path):
    """All axes are equally long, so that lining up the wrong ones would run too."""
    case = Case(body, (N, 3, 3, 3), {"w": (3,)}, opset, same_as, ({N: 2},))
    export = fedort.Trainer(case.check(tmp_path).folder).export(tmp_path / "export.onnx")
    arrays = draw(case.weights | {"x": (2, 3, 3, 3)}, np.random.default_rng(0))
    assert_close(fedort.Predictor(export)(arrays["x"]), case.reference()(arrays))


def test_an_opset_from_the_future_is_refused(tmp_path):
    with pytest.raises(InputError, match="upgrade onnx"):
        prepare(parse("y = MatMul(x, w)", {"x": (N, 2)}, {"w": (2, 2)}, NEWEST + 1), tmp_path)
