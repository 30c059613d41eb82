"""The edits for a GPU change no result. Here the edited graphs run on the CPU, which has every kernel."""

import numpy as np
import onnx
import pytest

from fedort.engine import in_place
from fedort.engine.gpu import cuda, webgpu
from fedort.engine.gpu.rewrites import for_gpu
from fedort.engine.runtime import CPU, cpu_session, session_on, session_options
from fedort.graph.proto import all_nodes, attributes_of
from tests.support import graphs
from tests.support.bundles import MODELS, randn
from tests.support.cases import assert_as_expected, bundle_of, train_case

LACKS = cuda.LACKS | webgpu.LACKS
ON_THE_CPU = LACKS - {"BitShift", "BitwiseXor"}  # theirs need kernels for uint32 that ORT 1.19's CPU lacks
INDICES = "p, at = MaxPool<{}>(x) y = Cast<to=1>(at)"


def run(model, x):
    return cpu_session(model.SerializeToString(), 1).run(None, {"x": x})[0]


def opset_of(model):
    return next(entry.version for entry in model.opset_import if not entry.domain)


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[0, 2, 1, 0], strides=[2, 1]>(x, w)",
        "y = ConvTranspose<pads=[0, 2, 1, 0], strides=[2, 3], output_padding=[1, 0]>(x, w)",
        "y = MaxPool<kernel_shape=[3, 2], pads=[0, 1, 2, 0], strides=[2, 2]>(x)",
        "y = AveragePool<kernel_shape=[3, 2], pads=[0, 1, 2, 0], strides=[2, 2]>(x)",
        "y = AveragePool<kernel_shape=[3, 2], pads=[0, 1, 2, 0], count_include_pad=1>(x)",
        INDICES.format("kernel_shape=[2, 2], strides=[2, 2]"),
        INDICES.format("kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2]"),
        INDICES.format("kernel_shape=[1, 1]"),
        "y = Gelu(x)",
        'y = Gelu<approximate="tanh">(x)',
        "y = LogSoftmax<axis=1>(x)",
        "y = Sum(x, x, 1.0)",
        "y = Sign(x)",
        "s = Shape(x) y = ConstantOfShape<value=float[1] {2}>(s)",
        "n = Size(x) y = Cast<to=1>(n)",
        "r = Sqrt(x) b = IsNaN(r) y = Cast<to=1>(b)",
        "a = Greater(x, 0.5) b = Less(x, -0.5) c = Or(a, b) y = Cast<to=1>(c)",
        "a = Greater(x, 0.5) b = ReduceMax<keepdims=0>(a, [3]) y = Cast<to=1>(b)",
        "a = Greater(x, -1.5) b = ReduceMin(a, [1]) y = Cast<to=1>(b)",
        "y = If(True) <then_branch = a () => (float[a, b, c, d] p) { p = Sign(x) }, "
        "else_branch = b () => (float[a, b, c, d] q) { q = Sum(x, x) }>",
    ],
)
def test_a_node_is_spelled_with_others_and_means_the_same(body):
    model = graphs.parse(body, {"x": ("N", 2, "H", "W")}, {"w": (2, 2, 3, 3)})
    edited, x = for_gpu(model, LACKS), np.round(randn(3, 2, 7, 6))  # with ties, and zeros
    np.testing.assert_allclose(run(edited, x), run(model, x), atol=1e-5)
    assert opset_of(edited) == 18
    for node in all_nodes(edited.graph):
        pads = attributes_of(node).get("pads", [])
        assert node.op_type not in LACKS and len(node.output) == 1
        assert pads[: len(pads) // 2] == pads[len(pads) // 2 :]


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Pad(x, [0, 0, 1, 0, 0, 1])", 18),
        ('y = Pad<mode="wrap">(x, [0, 0, 1, 0, 0, 1])', 19),
        ("y = AveragePool<kernel_shape=[2], dilations=[2]>(x)", 19),
    ],
)
def test_an_opset_is_lowered_only_as_far_as_it_means_the_same(body, opset):
    model, x = graphs.parse(body, {"x": (1, 2, 5)}), randn(1, 2, 5)
    edited = for_gpu(model, ())
    assert opset_of(edited) == opset
    np.testing.assert_array_equal(run(edited, x), run(model, x))


@pytest.mark.parametrize(
    "case",
    ["bn1d", "keras3_conv_same_strides", "resnet_op17", "lstm_op17", "transformer_op20", "unet_convt_op17"],
)
def test_an_edited_model_trains_as_in_its_own_framework(case, engine, tmp_path, monkeypatch):
    def edited(model, *_):
        edits.append(model := for_gpu(model, ON_THE_CPU))
        return model, []

    def shielded(graph, results):
        in_place.write_results(graph, results)
        in_place.shield(graph, results)

    def with_buffers(graph, manifest):
        in_place.add_gradient_buffers(graph, manifest)
        in_place.keep_buffers_on_gpu(graph, manifest)

    bundle, edits = bundle_of(MODELS / case), []
    monkeypatch.setattr("fedort.engine.compute.Compute.forms", ())
    for module in "graph_files", "training":
        monkeypatch.setattr(f"fedort.engine.{module}.for_device", edited)
    monkeypatch.setattr("fedort.engine.training.write_results", shielded)
    monkeypatch.setattr("fedort.engine.training.add_gradient_buffers", with_buffers)
    trained = train_case(MODELS / case, bundle, tmp_path / "trained.onnx", engine=engine)
    assert_as_expected(MODELS / case, trained)
    assert {opset_of(model) for model in edits} == {18}


def test_the_optimizer_leaves_a_shield_in_place(tmp_path):
    model = graphs.parse("t = Transpose(w) y = MatMul(x, t)", {"x": (2, 3), "w": (4, 3)})
    in_place.shield(model.graph, ["w"])
    options = session_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    session_on(CPU, model.SerializeToString(), options)
    nodes = onnx.load(tmp_path / "optimized.onnx").graph.node
    assert [node.op_type for node in nodes if "w" in node.input] == ["Sum"]
