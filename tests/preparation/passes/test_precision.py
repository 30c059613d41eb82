"""Models in float16 or float64 train in float32."""

import numpy as np
import onnx
import pytest
from onnx import helper

import fedort
from tests.support.graphs import Case, N, assert_close, coefficients, parse, prepare


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("casts", [False, True], ids=["throughout", "between casts"])
def test_gradients_have_float32s_precision(dtype, casts, tmp_path):
    random, kind = np.random.default_rng(0), helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    w, x = random.uniform(-1, 1, (3, 2)).astype(dtype), random.uniform(-1, 1, (4, 3)).astype(dtype)
    edge = 1 if casts else kind
    body = f"a = Cast<to={kind}>(x) m = MatMul(a, w) t = Tanh(m) y = Cast<to={edge}>(t)"
    model = parse(body, {"x": (N, 3)}, {"w": w})
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = edge

    trainer = fedort.Trainer(prepare(model, tmp_path).folder)
    trainer.backward({"x": x})

    x, w = x.astype(np.float64), w.astype(np.float64)
    assert_close(trainer.gradients["w"], x.T @ (coefficients((4, 2)) / np.cosh(x @ w) ** 2))


def test_an_old_float16_model_is_checked_and_exported_in_float16(tmp_path):
    weights = {"k": np.random.default_rng(0).uniform(-1, 1, (2, 3, 1, 1)).astype(np.float16)}
    model = parse("c = Conv(x, k) p = GlobalAveragePool(c) y = Softmax(p)", {"x": (1, 3, 4, 4)}, weights, 7)
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    path = fedort.Trainer(prepare(model, tmp_path).folder).export(tmp_path / "trained.onnx")
    assert onnx.load(path).graph.input[0].type == model.graph.input[0].type
    assert fedort.Predictor(path)(np.ones((1, 3, 4, 4))).dtype == np.float16


@pytest.mark.parametrize("op_type", ["ArgMax", "ArgMin"])
def test_the_place_of_an_extreme_among_int64_values(op_type, tmp_path):
    body = f"""s = Mul(x, 1000.0) i = Cast<to=7>(s) at = {op_type}<axis=1>(i)
        a = Mul(x, w) y = GatherElements<axis=1>(a, at)"""
    Case(body, (N, 3), {"w": (3,)}).check(tmp_path)
