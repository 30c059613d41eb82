"""Every gradient rule, element by element, against central differences of a reference in float64."""

import re

import numpy as np
import pytest

from fedort.graph.builder import KERNELS
from fedort.preparation.gradients.backward import RULES
from tests.support.graphs import SIZES, Case, N

FREE, LINE, PLANE, VOLUME = (N, "L", 3), (N, 2, "L"), (N, 2, "H", "W"), (N, 1, "D", 3, "H")
ONES = ({N: 2, "L": 1, "H": 1, "W": 3}, {N: 1, "L": 4, "H": 3, "W": 1})  # free sizes that come to broadcast
POSITIVE = np.array([0.5, 1.25, 2.0], np.float32)

ACTIVATIONS = [
    *(
        Case(f"wide = Mul(x, 4.0) y = {call}(wide)", (N, 8))
        for call in (
            "Abs", "Asinh", "Atan", "Celu", "Celu<alpha=2.0>", "Cos", "Cosh", "Elu", "Elu<alpha=0.5>", "Erf",
            "Exp", "Gelu", 'Gelu<approximate="tanh">', "HardSigmoid", "HardSigmoid<alpha=0.3, beta=0.4>",
            "HardSwish", "LeakyRelu", "LeakyRelu<alpha=0.3>", "Mish", "Neg", "Relu", "Selu",
            "Selu<alpha=1.2, gamma=2.0>", "Shrink<lambd=1.5, bias=0.5>", "Sigmoid", "Sin", "Sinh", "Softplus",
            "Softsign", "Tanh", "ThresholdedRelu", "ThresholdedRelu<alpha=0.3>",
        )
    ),
    *(Case(f"a = Mul(x, 0.8) y = {name}(a)", (N, 4)) for name in ("Acos", "Asin", "Atanh", "Tan")),
    *(Case(f"a = Add(x, 2.5) y = {name}(a)", (N, 4)) for name in ("Acosh", "Log", "Reciprocal", "Sqrt")),
    Case("y = PRelu(x, w)", LINE, {"w": (2, 1)}),
    Case("y = PRelu(x, w)", weights={"w": (1,)}),
    Case("y = Clip(x, -0.3, 0.5)"),
    Case('y = Clip(x, "", w)', weights={"w": ()}),
    Case("high = Add(w, 0.4) y = Clip(x, w, high)", weights={"w": ()}),
    Case("a = Relu(x) y = Sqrt(a)"),
    Case("a = Clip(x, 0.0) y = Pow(a, 0.5)"),
    *(Case(f"y = {name}{axis}(x)", FREE) for name in ("Softmax", "LogSoftmax") for axis in ("", "<axis=1>")),
]  # fmt: skip

ARITHMETIC = [
    *(Case("y = Mul(x, w)", weights={"w": w}) for w in [(), (1,), (3, 1), (1, 1, 4), (2, 1, 1, 4)]),
    Case("y = Add(w, x)", (N, 1, 4), {"w": (3, 1)}),
    Case("y = Sub(w, x)", (N, "L", 1), {"w": (3,)}, sizes=SIZES + ONES),
    Case("t = Transpose<perm=[0, 2, 1]>(x) y = Mul(x, t)", (N, "L", 1), sizes=SIZES + ONES),
    Case("m = ReduceMean(x, [2]) y = Mul(x, m)", PLANE, sizes=ONES),
    Case("m = ReduceMean(x, [0]) y = Mul(x, m)"),
    Case("a = Add(x, 2.0) y = Div(w, a)", FREE, {"w": (3,)}),
    Case("a = Mul(x, 5.0) y = Mod<fmod=1>(a, w)", FREE, {"w": POSITIVE}),
    Case("a = Add(x, 1.5) y = Pow(a, w)", weights={"w": (4,)}),
    *(Case(f"y = Pow(x, {exponent})") for exponent in ("2", "3.0")),
    Case("a = Relu(x) y = Pow(a, [0.0, 1.0, 2.0, 3.0])"),
    *(Case(f"y = {name}(x, w, v)", FREE, {"w": (3,), "v": ()}) for name in ("Sum", "Max", "Min")),
    Case("a = Sin(x) y = Mean(x, a, x)"),
    Case("y = Max(x, x)"),
    Case("c = Greater(x, 0.0) y = Where(c, x, w)", FREE, {"w": (3,)}),
    Case("c = Greater([[1], [0], [1]], 0) y = Where(c, w, x)", weights={"w": (4,)}),
    Case("y = Expand(x, [2, 1, 3, 1])", (N, 1, 4)),
    Case("s = Shape(x) e = Expand(w, s) y = Mul(e, x)", FREE, {"w": (1, 3)}, sizes=SIZES + ONES),
]

REDUCTIONS = [
    *(
        Case(f"a = Add(x, {shift}) y = Reduce{kind}{call}", (N, "L", 2))
        for kind, shift in (
            ("Sum", 0.0), ("Mean", 0.0), ("Max", 0.0), ("Min", 0.0), ("Prod", 0.5), ("L1", 0.0), ("L2", 0.0),
            ("SumSquare", 0.0), ("LogSum", 1.5), ("LogSumExp", 0.0),
        )
        for call in ("(a, [1])", "<keepdims=0>(a, [-1, 0])")
    ),
    Case("y = ReduceMean<keepdims=0>(x)", FREE),
    Case("y = ReduceSum<noop_with_empty_axes=1>(x, [])"),
    Case("a = Relu(x) y = ReduceProd(a, [2])", (N, 6, 2)),
    Case("a = Relu(x) y = ReduceL2(a, [2])", (N, 6, 2)),
    *(Case(f"y = Global{kind}Pool(x)", x) for kind in ("Average", "Max") for x in (LINE, (N, 2, 2, 3, 2))),
    *(Case(f"y = CumSum<exclusive={e}, reverse={r}>(x, -2)", FREE) for e in (0, 1) for r in (0, 1)),
]  # fmt: skip

PRODUCTS = [
    Case("y = Gemm(x, w)", (N, 3), {"w": (3, 4)}),
    Case("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, w, b)", (N, 3), {"w": (4, 3), "b": (4,)}),
    Case("y = Gemm<transA=1, transB=1, alpha=1.5>(w, x, b)", (N, 3), {"w": (3, 4), "b": (4, 1)}),
    Case("y = Gemm<transA=1, beta=0.0>(x, x, b)", (N, 3), {"b": ()}),
    *(Case("y = MatMul(x, w)", FREE, {"w": w}) for w in [(3,), (3, 2), (1, 3, 2), (2, 1, 3, 2)]),
    *(Case("y = MatMul(w, x)", LINE, {"w": w}) for w in [(2,), (3, 2), (2, 1, 3, 2)]),
    Case("dot = MatMul(w, v) y = Mul(x, dot)", weights={"w": (3,), "v": (3,)}),
    Case("t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)", FREE, sizes=SIZES + ONES),
    *(
        Case(f'y = Einsum<equation="{equation}">(x, w)', x, {"w": w})
        for equation, x, w in (
            ("blc,cd->bdl", FREE, (3, 2)),
            ("...c, cd -> ...d", FREE, (3, 2)),
            ("zyc,ca", FREE, (3, 2)),
            ("...c,...c", FREE, (1, 1, 3)),
            ("b...,k->k...b", FREE, (2,)),
            ("blc,de->bd", FREE, (2, 2)),
            ("bii,i->bi", (N, 3, 3), (3,)),
            ("bii,jj->b", (N, 3, 3), (2, 2)),
            ("bij,ij->bij", (N, 3, 4), (1, 4)),
            ("bij,ij->b", (N, 3, 1), (1, 4)),
            ("bLl,lK->bKL", FREE, (3, 2)),
            ("blc,->blc", FREE, ()),
        )
    ),
    Case('y = Einsum<equation="bi,kij,bj->bk">(x, w, x)', (N, 3), {"w": (2, 3, 3)}),
    Case('y = Einsum<equation="blc->bc">(x)', FREE),
]

MOVEMENT = [
    Case("a = Identity(x) b = Cast<to=1>(a) c = CastLike(b, x) y = Dropout(c)"),
    Case("y = Reshape(x, [0, -1, 1])", FREE),
    Case("y = Flatten<axis=2>(x)", FREE),
    Case("a = Unsqueeze(x, [1, -1]) y = Squeeze(a, [1])", FREE),
    Case("y = Transpose(x)", FREE),
    Case("y = Transpose<perm=[1, 2, 0]>(x)", FREE),
    Case("a = Sin(x) y = Concat<axis=-2>(x, a, x)", FREE),
    Case("y = Concat<axis=0>(w, x)", (N, 3), {"w": (2, 3)}),
    Case("a, b, c = Split<axis=2>(x, [1, 2, 1]) y = Mul(c, b)"),
    Case("a, y = Split<axis=1, num_outputs=2>(x)", FREE),
    Case("y = Trilu(x)", FREE),
    Case("y = Trilu<upper=0>(x, -1)"),
    Case("t = Transpose<perm=[1, 2, 0]>(x) y = ReverseSequence(t, [3, 1, 2, 3])"),
    Case("y = SpaceToDepth<blocksize=2>(x)", (N, 2, 2, 4)),
    *(Case(f'y = DepthToSpace<blocksize=2, mode="{m}">(x)', (N, 8, "D", 1)) for m in ("DCR", "CRD")),
]

INDEXING = [
    Case("y = Tile(x, [2, 1, 3])", FREE),
    Case("y = Gather<axis=1>(x, [[0, -1], [2, 0]])", FREE),
    Case("y = Gather<axis=-1>(x, -2)", FREE),
    Case("i = ArgMax<axis=2>(x) rows = Gather(w, i) y = Add(rows, 1.0) ", weights={"w": (4, 2)}, opset=10),
    Case("y = GatherElements<axis=-1>(x, [[[0, 0, -1], [3, 1, 1]]])"),
    Case("y = GatherND(x, [[0, 1], [0, -1], [0, 1]])", FREE),
    Case("i = ArgMax<axis=1>(x) j = Slice(i, [0], [1], [2]) y = GatherND<batch_dims=1>(x, j)"),
    Case("keep = Greater([1, 0, 1], 0) y = Compress<axis=2>(x, keep)", FREE),
    Case("row = Reshape(x, [-1]) keep = Greater(row, 0.3) y = Compress(x, keep)"),
    Case("y, i = TopK<axis=1>(x, [2])", FREE),
    Case("y, i = TopK<largest=0>(x, [3])"),
    *(
        Case(f"y = Slice(x, {bounds})", x)
        for x in ((N, 5, 3), FREE)
        for bounds in (
            "[0, 1], [99, -1]",
            "[-3, 1], [99, 2], [1, -1]",
            "[-1, 0], [-99, 3], [1, 2], [-2, 2]",
            "[99], [0], [1], [-1]",
            "[-99], [2], [1]",
        )
    ),
    Case("y = Slice(x, [1], [9], [0])", sizes=({N: 4}, {N: 1})),
    Case("y = Slice(x, [0], [2], [0])", sizes=({N: 4}, {N: 1})),
    Case("y = Slice(x, [-2], [99], [0])", sizes=({N: 4}, {N: 1})),
    Case("n = Shape<start=1, end=2>(x) rows = Slice(w, [0], n) y = Mul(x, rows)", FREE, {"w": (12, 3)}),
    *(
        Case(f'y = Pad<mode="{mode}">(x, {pads})', FREE)
        for mode in ("constant", "reflect", "edge", "wrap")
        for pads in ("[0, 2, 1, 0, 1, 2]", '[2, -1, 0, 2], "", [-1, 1]')
    ),
    Case("y = Pad(x, [0, 1, 0, 0, 2, 1], w)", FREE, {"w": ()}),
    Case("y = ScatterElements<axis=2>(x, [[[3, 0], [1, -2]]], w)", weights={"w": (1, 2, 2)}),
    Case('y = ScatterElements<axis=1, reduction="add">(x, [[[1], [1]]], w)', FREE, {"w": (1, 2, 1)}),
    Case("y = ScatterND(x, [[0, 2], [0, 0]], w)", FREE, {"w": (2, 3)}),
    Case('y = ScatterND<reduction="add">(x, [[0, 1], [0, 1]], w)', FREE, {"w": (2, 3)}),
    *(
        Case(
            f'y = ScatterElements<axis=1, reduction="{how}">(x, [[[1, 0], [1, 2]]], w)',
            FREE,
            {"w": (1, 2, 2)},
        )
        for how in ("max", "min")
    ),
]

NORMALIZATION = [
    Case("y = LayerNormalization(x, w, b)", FREE, {"w": (3,), "b": (3,)}),
    Case("y = LayerNormalization<axis=1, epsilon=0.1>(x, w)", weights={"w": (3, 4)}),
    Case(
        "a, mean, inverse = LayerNormalization(x, w) b = Mul(a, mean) y = Add(b, inverse)", FREE, {"w": (3,)}
    ),
    *(
        Case("y = InstanceNormalization<epsilon=0.01>(x, w, b)", x, {"w": (2,), "b": (2,)})
        for x in (LINE, (N, 2, 2, 2, 2))
    ),
    *(
        Case("y = BatchNormalization(x, w, b, [0.1, -0.2], [0.5, 2.0])", x, {"w": (2,), "b": (2,)})
        for x in ((N, 2), LINE, (N, 2, 2, 2, 2))
    ),
]

SAME = ('auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"')
CONVOLUTIONS = [
    Case("y = Conv(x, w, b)", LINE, {"w": (3, 2, 3), "b": (3,)}),
    Case("y = Conv<pads=[2, 0], strides=[3], dilations=[2]>(x, w)", LINE, {"w": (1, 2, 2)}),
    Case("y = Conv<pads=[0, 2, 1, 0], strides=[2, 3]>(x, w, b)", PLANE, {"w": (2, 2, 2, 3), "b": (2,)}),
    Case("y = Conv<group=2, dilations=[1, 2], pads=[1, 1, 1, 1]>(x, w)", PLANE, {"w": (4, 1, 2, 2)}),
    Case("y = Conv<pads=[1, 0, 0, 0, 1, 1], strides=[2, 1, 2]>(x, w)", VOLUME, {"w": (2, 1, 2, 2, 2)}),
    Case("y = Conv(x, w)", (N, 2, 3, 2), {"w": (3, 2, 1, 1)}),
    Case("y = Conv<strides=[2, 2]>(x, w)", (N, 2, 3, 4), {"w": (3, 2, 1, 1)}),
    Case("y = Conv<pads=[1, 0, 0, 2]>(x, w)", (N, 2, 3, 2), {"w": (3, 2, 1, 1)}),
    Case('y = Conv<auto_pad="VALID", strides=[2]>(x, w)', LINE, {"w": (2, 2, 2)}),
    *(
        Case(f"y = Conv<{mode}, {steps}>(x, w)", x, {"w": (1, 2, 4)})
        for mode in SAME
        for steps, x in (
            ("strides=[1]", LINE), ("strides=[3]", LINE), ("strides=[2]", (N, 2, 7)), ("strides=[6]", LINE),
            ("strides=[2], dilations=[2]", LINE),
        )
    ),
    Case('y = Conv<auto_pad="SAME_UPPER", strides=[2, 3]>(x, w)', PLANE, {"w": (1, 2, 3, 2)}),
    Case("y = Conv(x, w)", (N, 50, 4), {"w": (1, 50, 4)}),  # deep enough for two portable products
    # ConvGrad overruns its buffer on these.
    Case("y = Conv<group=2, strides=[2], pads=[1, 2]>(x, w)", (N, 4, "L"), {"w": (2, 2, 3)}),
    Case("y = Conv<group=4, dilations=[2]>(x, w)", (N, 4, 7), {"w": (4, 1, 2)}),
    Case("y = Conv<group=2, strides=[1, 2, 1]>(x, w)", (N, 2, 2, "H", 2), {"w": (4, 1, 2, 2, 1)}),
    Case("y = ConvTranspose(x, w, b)", LINE, {"w": (2, 3, 2), "b": (3,)}),
    *(
        Case(f"y = ConvTranspose<{given}>(x, w)", x, {"w": (2, 2, 3)})
        for given, x in (
            ("strides=[2], pads=[0, 2], output_padding=[1]", LINE),
            ("strides=[2], dilations=[3], output_padding=[1], group=2", LINE),
            ("strides=[2], output_shape=[8]", (N, 2, 4)),
            ("strides=[2], output_shape=[10]", (N, 2, 4)),
            ('strides=[2], auto_pad="VALID"', LINE),
            *((f"strides=[2], {mode}", LINE) for mode in SAME),
            *((f"strides=[2], dilations=[2], output_padding=[1], {mode}", LINE) for mode in SAME),
            *((f"strides=[2], output_shape=[6], {mode}", (N, 2, 4)) for mode in SAME),
        )
    ),
    Case("y = ConvTranspose<strides=[2, 1], pads=[1, 0, 0, 1], group=2>(x, w)", PLANE, {"w": (2, 1, 2, 3)}),
    Case("y = ConvTranspose<strides=[1, 2, 2], group=2>(x, w)", (N, 2, 2, "D", 2), {"w": (2, 2, 2, 1, 2)}),
    Case("y = Col2Im(x, [3, 3], [2, 2])", (N, 8, 4)),
    Case("y = Col2Im<strides=[2, 1], pads=[1, 0, 0, 1], dilations=[1, 2]>(x, [3, 3], [2, 2])", (N, 4, 4)),
]  # fmt: skip

POOLING = [
    *(
        Case(f"y = {pool}, {given}>(x)", x)
        for pool in (
            "MaxPool<storage_order=0",
            "AveragePool<count_include_pad=0",
            "AveragePool<count_include_pad=1",
        )
        for given, x in (
            ("kernel_shape=[3], pads=[2, 1]", LINE),
            ("kernel_shape=[2], dilations=[2], strides=[2], pads=[1, 0]", LINE),
            ("kernel_shape=[3, 2], strides=[2, 3], pads=[1, 0, 0, 1]", (N, 1, "H", "W")),
            ("kernel_shape=[2, 2, 2], strides=[1, 2, 2], pads=[0, 1, 0, 1, 0, 0]", (N, 1, "D", 2, 3)),
            ('kernel_shape=[2], strides=[2], auto_pad="VALID"', LINE),
        )
    ),
    Case("y = MaxPool<kernel_shape=[2, 2], storage_order=1>(x)", (N, 2, 3, 4)),
    Case(
        "p, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x) "
        "y = MaxUnpool<kernel_shape=[2, 2], strides=[2, 2]>(p, i)",
        (N, 2, 2, 4),
    ),
]

IMAGE = (N, 1, "D", 3)
RESIZING = [
    *(
        Case(
            f'y = Resize<mode="{mode}", coordinate_transformation_mode="{how}">(x, "", [1.0, 1.0, 2.0, 3.0])',
            IMAGE,
        )
        for mode in ("nearest", "linear", "cubic")
        for how in ("half_pixel", "align_corners", "asymmetric")
    ),
    *(
        Case(f'y = Resize<{given}>(x, "", {target})', x)
        for given, target, x in (
            ('mode="linear"', "[1.0, 1.0, 1.7]", (N, 1, "L")),
            ('mode="linear"', "[1.0, 1.0, 0.6, 1.5]", (N, 1, "H", 3)),
            ('mode="linear"', "[1.0, 2.0, 2.0, 1.0]", (N, "D", 2, 2)),
            ('mode="linear"', "[1.0, 1.0, 2.0, 1.0, 1.5]", (N, 1, 2, 2, 2)),
            ('mode="linear", axes=[3, 2]', "[2.0, 1.5]", IMAGE),
            ('mode="linear", axes=[2, 3]', '"", [5, 2]', IMAGE),
            ('mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_larger"', '"", [7, 5]', (N, 1, 3, 3)),
            (
                'mode="linear", axes=[2, 3], keep_aspect_ratio_policy="not_smaller"',
                '"", [3, 8]',
                (N, 1, 3, 4),
            ),
            ('mode="linear", antialias=1', "[1.0, 1.0, 0.5, 0.5]", (N, 1, 4, 4)),
            ('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5', "[1.0, 1.0, 1.5, 1.0]", IMAGE),
            (
                'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"',
                "[1.0, 1.0, 1.0, 1.5]",
                IMAGE,
            ),
            (
                'mode="linear", coordinate_transformation_mode="pytorch_half_pixel", axes=[2, 3]',
                '"", [2, 4]',
                IMAGE,
            ),
            ('nearest_mode="ceil"', "[1.0, 1.0, 0.6, 1.4]", (N, 1, "H", 3)),
            ('nearest_mode="floor", axes=[1]', '"", [7]', FREE),
        )
    ),
]

_CELL = """(float[?,3] h, float[?,3] item) => (float[?,3] next, float[?,3] out) {
    mixed = MatMul(h, w) total = Add(mixed, item) next = Tanh(total) out = Mul(next, item) }"""
_START = "h0 = ReduceMean<keepdims=0>(x, [1]) t = Transpose<perm=[1, 0, 2]>(x)"
_BACKWARDS = "r = Slice(t, [-1], [-99], [0], [-1])"
SCANS = [
    Case(f"{_START} y, all = Scan<num_scan_inputs=1, body=cell {_CELL}>(h0, t)", FREE, {"w": (3, 3)}),
    Case(f"{_START} last, y = Scan<num_scan_inputs=1, body=cell {_CELL}>(h0, t)", FREE, {"w": (3, 3)}),
    Case(
        f"{_START} last, y = Scan<num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1], "
        f"scan_output_axes=[-1], scan_output_directions=[1], body=cell {_CELL}>(h0, x)",
        FREE,
        {"w": (3, 3)},
        same_as=f"{_START} {_BACKWARDS} last, all = Scan<num_scan_inputs=1, body=cell {_CELL}>(h0, r) "
        "back = Slice(all, [-1], [-99], [0], [-1]) y = Transpose<perm=[1, 2, 0]>(back)",
    ),
    Case(
        """y = Scan<num_scan_inputs=1, body=each (float[?,3] item) => (float[?,3] out) {
            out = Mul(item, w) }>(x)""",
        FREE,
        {"w": (3,)},
    ),
    Case(
        f"""{_START} n, y = Scan<num_scan_inputs=1, body=count (int64 i, float[?,3] h, float[?,3] item) =>
            (int64 j, float[?,3] next) {{ j = Add(i, 1) k = Mod(i, 2) row = Gather(w, k) scaled = Mul(h, row)
            next = Add(scaled, item) }}>(0, h0, t)""",
        FREE,
        {"w": (2, 3)},
    ),
]

_IF = """y = If(c) <then_branch = yes () => (float[?,?,3] a) { s = Sin(x) a = Mul(s, w) },
    else_branch = no () => (float[?,?,3] b) { b = Mul(x, x) }>"""
BRANCHES = [
    Case(f"total = ReduceSum<keepdims=0>(x) c = {compare}(total, 0.0) {_IF}", FREE, {"w": (3,)})
    for compare in ("Greater", "Less")
]

CASES = [
    *ACTIVATIONS, *ARITHMETIC, *REDUCTIONS, *PRODUCTS, *MOVEMENT, *INDEXING, *NORMALIZATION, *CONVOLUTIONS,
    *POOLING, *RESIZING, *SCANS, *BRANCHES,
]  # fmt: skip


@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient(case, tmp_path):
    case.check(tmp_path)


def test_every_rule_has_a_case():
    covered = {name for case in CASES for name in re.findall(r"= (\w+)[<(]", case.body)}
    assert {name for name in RULES if not name.startswith(KERNELS)} - covered == set()
