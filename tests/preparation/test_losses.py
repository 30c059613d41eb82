import numpy as np
import onnx
import pytest

import fedort
from tests.support.bundles import (
    BATCH,
    PYTORCH,
    TWO_LAYER_WEIGHTS,
    cross_entropy,
    exported,
    index_of,
    prepared,
    randn,
    reference_output,
    write_model,
)

X, LABELS = BATCH
WEIGHTS = [0.5, 2.0, 1.25]
CASES = {
    "cross-entropy": ("cross-entropy", "labels"),
    "class-weights": ({"class_weights": WEIGHTS}, "labels"),
    "smoothing": ({"label_smoothing": 0.2}, "labels"),
    "ignore-index": ({"ignore_index": -100}, "gappy"),
    "all-three": ({"class_weights": WEIGHTS, "label_smoothing": 0.2, "ignore_index": -100}, "gappy"),
    "mse": ("mse", "values"),
    "l1": ("l1", "values"),
    "huber": ({"kind": "huber", "delta": 0.6}, "values"),
    "bce": ("bce", "values"),
    "sum": ([{"weight": 0.3}, {"kind": "mse", "target": "values", "weight": 2}], "labels"),
}


def assert_trains_as_pytorch(bundle, name, data):
    trainer = fedort.Trainer(bundle, lr=0.1)
    assert trainer.evaluate(data)["loss"] == pytest.approx(PYTORCH[f"loss/{name}/first"], rel=1e-5)
    trainer.fit(data, epochs=10)
    np.testing.assert_allclose(trainer.get_vector(), PYTORCH[f"loss/{name}"], rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", CASES)
def test_built_in_losses_match_pytorch(tmp_path, name):
    loss, target = CASES[name]
    data = {"x": X, "target": PYTORCH[target], "values": PYTORCH["values"]}
    assert_trains_as_pytorch(prepared(tmp_path, loss=loss), name, data)


FORMULAS = """
import numpy as np
from fedort.algorithms import cross_entropy

def focal(logits, labels):
    losses = cross_entropy(logits, labels)
    return (1 - np.exp(-losses)) ** 1.5 * losses

def pinball(output, target):
    return np.maximum(0.8 * (target - output), -0.2 * (target - output)).mean()

def branching(output, target):
    return output if target.sum() else -output
"""


@pytest.mark.parametrize(("name", "kind"), [("focal", "cross-entropy"), ("pinball", "mse")])
def test_a_loss_in_python_matches_pytorch(tmp_path, name, kind):
    (tmp_path / "formulas.py").write_text(FORMULAS)
    function = f"{tmp_path}/formulas.py:{name}"
    bundle = prepared(tmp_path, loss=function if name == "focal" else {"kind": kind, "function": function})
    assert_trains_as_pytorch(bundle, name, (X, PYTORCH["labels" if name == "focal" else "values"]))
    assert not index_of(bundle).couples_examples


def test_a_mistake_in_a_loss_in_python_is_reported_at_its_line(tmp_path):
    (tmp_path / "formulas.py").write_text(FORMULAS)
    with pytest.raises(fedort.InputError, match=r"formulas.py, line 13, in model.loss, .* np.where"):
        prepared(tmp_path, loss=f"{tmp_path}/formulas.py:branching")


def test_evaluation_in_batches_gives_the_loss_of_the_whole(tmp_path):
    """The rows are sorted, so that the batches differ in their weights and ignored labels."""
    rows = np.repeat(np.arange(8), 100)
    trainer = fedort.Trainer(prepared(tmp_path, loss=CASES["all-three"][0]))
    result = trainer.evaluate((X[rows], PYTORCH["gappy"][rows]))
    assert result["loss"] == pytest.approx(PYTORCH["loss/all-three/first"], rel=1e-5)
    predicted, counted = reference_output(write_model(tmp_path), x=X).argmax(1), PYTORCH["gappy"] >= 0
    assert result["accuracy"] == np.mean(predicted[counted] == PYTORCH["gappy"][counted])


def test_a_batch_of_ignored_labels_changes_nothing(tmp_path):
    trainer = fedort.Trainer(prepared(tmp_path, loss={"ignore_index": 1}), lr=0.1)
    before = trainer.get_vector()
    assert trainer.step((X, np.ones(8))) == 0
    np.testing.assert_array_equal(trainer.get_vector(), before)


def linear(tmp_path, tail, shape="n, 3", scale=1):
    text = f"(float[n, 4] x) => (float[{shape}] y) {{ z = MatMul(x, w) {tail} }}"
    return write_model(tmp_path, text, {"w": scale * randn(4, 3)})


@pytest.mark.parametrize(
    ("tail", "scale"),
    [
        ("y = Softmax(z)", 100),
        ("y = LogSoftmax(z)", 100),
        ("p = Softmax(z) t = Transpose(p) i = Identity(t) y = Transpose(i)", 100),
        ("e = Exp(z) a = Constant<value_ints = [1]>() s = ReduceSum(e, a) y = Div(e, s)", 1),
    ],
)
def test_cross_entropy_looks_through_a_final_softmax(tmp_path, tail, scale):
    trainer = fedort.Trainer(prepared(tmp_path, linear(tmp_path, tail, scale=scale)))
    assert trainer.backward(BATCH) == pytest.approx(cross_entropy(X @ randn(4, 3) * scale, LABELS), rel=1e-5)


def test_bce_looks_through_a_final_sigmoid_and_mse_does_not(tmp_path):
    path, values = linear(tmp_path, "y = Sigmoid(z)", scale=30), PYTORCH["values"]
    logits = (X @ randn(4, 3) * 30).astype(np.float64)
    assert np.abs(logits).max() > 100
    bce, mse = (
        fedort.Trainer(prepared(tmp_path, path, loss=kind)).backward((X, values)) for kind in ("bce", "mse")
    )
    assert bce == pytest.approx(np.mean(np.logaddexp(0, logits) - logits * values), rel=1e-5)
    assert mse == pytest.approx(np.mean((1 / (1 + np.exp(-logits)) - values) ** 2), rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "setting", "axis"),
    [((5, 3), None, 2), ((3, 5), 1, 1), ((3, 2, 5), None, 1), ((2, 5, 3), -1, 3)],
)
def test_classes_lie_on_the_documented_axis(tmp_path, shape, setting, axis):
    sizes = ", ".join(map(str, shape))
    text = f"(float[n, {sizes}] x) => (float[n, {sizes}] y) {{ y = Mul(x, weight) }}"
    bundle = prepared(tmp_path, write_model(tmp_path, text, {"weight": randn(*shape)}), class_axis=setting)
    x = randn(4, *shape)
    scores = np.moveaxis(x * randn(*shape), axis, -1)
    labels = np.random.default_rng(0).integers(0, 3, scores.shape[:-1])
    result = fedort.Trainer(bundle).evaluate((x, labels))
    assert result == pytest.approx(
        {"loss": cross_entropy(scores, labels), "accuracy": np.mean(scores.argmax(-1) == labels)}
    )


def test_tokens_flattened_into_the_batch_take_one_row_of_labels_each(tmp_path):
    text = "(float[n, 5, 4] x) => (float[m, 3] y) { z = MatMul(x, w) y = Flatten<axis = 2>(z) }"
    bundle = prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3)}))
    x, labels = randn(2, 5, 4), np.arange(10).reshape(2, 5) % 3
    assert fedort.Trainer(bundle).backward((x, labels)) == pytest.approx(
        cross_entropy(x @ randn(4, 3), labels)
    )


@pytest.mark.parametrize(
    ("loss", "wrong"), [("mse", np.zeros((2, 1, 3))), ("cross-entropy", np.zeros((2, 1)))]
)
def test_a_target_of_another_free_size_is_never_broadcast(tmp_path, loss, wrong):
    path = write_model(
        tmp_path, "(float[n, t, 4] x) => (float[n, t, 3] y) { y = MatMul(x, w) }", {"w": randn(4, 3)}
    )
    trainer = fedort.Trainer(prepared(tmp_path, path, loss=loss))
    for action in (trainer.step, trainer.evaluate):
        with pytest.raises(
            fedort.InputError, match="array target does not have the shape of the model's output"
        ):
            action((randn(2, 7, 4), wrong))
    assert trainer.step((randn(2, 1, 4), wrong)) > 0


def test_several_inputs_and_an_input_as_its_own_target(tmp_path):
    text = "(float[n, 4] a, float[n, 4] b) => (float[n, 4] y) { s = Add(a, b) y = MatMul(s, w) }"
    bundle = prepared(
        tmp_path, write_model(tmp_path, text, {"w": randn(4, 4)}), loss={"kind": "mse", "target": "a"}
    )
    a, b = randn(6, 4), randn(6, 4, seed=1)
    assert fedort.Trainer(bundle).backward({"b": b, "a": a}) == pytest.approx(
        np.mean(((a + b) @ randn(4, 4) - a) ** 2)
    )


def test_a_loss_graph_binds_outputs_and_data_by_name(tmp_path):
    text = """(float[n, 3] scores, float[n, 3] values) => (float loss) {
        d = Sub(scores, values) s = Mul(d, d) loss = ReduceMean<keepdims = 0>(s)
    }"""
    bundle = prepared(tmp_path, loss=write_model(tmp_path, text, {}, opset=11))
    assert_trains_as_pytorch(bundle, "mse", {"x": X, "values": PYTORCH["values"]})


def test_a_loss_graph_s_labels_are_checked_too(tmp_path):
    text = """(float[n, c] scores, int64[n] target) => (float loss) {
        loss = SoftmaxCrossEntropyLoss<ignore_index = -100>(scores, target)
    }"""
    bundle = prepared(tmp_path, loss=write_model(tmp_path, text, {}))
    assert_trains_as_pytorch(bundle, "ignore-index", (X, PYTORCH["gappy"]))
    with pytest.raises(fedort.InputError, match="has -1 in row 0"):
        fedort.Trainer(bundle).step((X, LABELS - 1))


def test_a_loss_graph_can_pull_weights_towards_given_values(tmp_path):
    text = """(float[3] "fc2.bias") => (float loss) {
        d = Sub("fc2.bias", anchor) loss = ReduceSumSquare<keepdims = 0>(d)
    }"""
    pull = {"kind": write_model(tmp_path, text, {"anchor": randn(3)}), "weight": 0.25}
    plain, pulled = (
        fedort.Trainer(prepared(tmp_path, loss=loss)) for loss in (None, ["cross-entropy", pull])
    )
    gap = TWO_LAYER_WEIGHTS["fc2.bias"] - randn(3)
    assert pulled.backward(BATCH) - plain.backward(BATCH) == pytest.approx(0.25 * gap @ gap, rel=1e-5)
    np.testing.assert_allclose(
        pulled.gradients["fc2.bias"] - plain.gradients["fc2.bias"], 0.5 * gap, atol=1e-6
    )
    assert set(pulled.weights) == set(TWO_LAYER_WEIGHTS)


@pytest.mark.training
def test_an_onnxblock_is_a_loss(tmp_path, monkeypatch):
    blocks = fedort.onnxblock

    class Both(blocks.Block):
        def build(self, scores):
            labels = blocks.loss.CrossEntropyLoss()(scores, "target")
            values = blocks.loss.MSELoss()(scores, "values")
            times = blocks.blocks.Mul()
            return blocks.blocks.Add()(
                times(labels, blocks.blocks.Constant(0.3)()), times(values, blocks.blocks.Constant(2.0)())
            )

    monkeypatch.chdir(tmp_path)
    bundle = fedort.prepare(write_model(tmp_path), tmp_path / "bundle", loss=Both())
    assert_trains_as_pytorch(bundle, "sum", {"x": X, "target": LABELS, "values": PYTORCH["values"]})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": {"output": "score"}}, "no output or inner tensor score; did you mean scores"),
        ({"loss": {"class_weights": [1, 2]}}, "2 class_weights for 3 classes"),
        ({"loss": ["cross-entropy", "mse"]}, "give the term a target of its own"),
        ({"class_axis": 2}, "axis 2 of output scores cannot hold the classes"),
        ({"loss": "crossentropy"}, "did you mean cross-entropy"),
    ],
)
def test_a_loss_that_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(fedort.InputError, match=message):
        prepared(tmp_path, **settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[n, 4] x) => (float[n, 3] a, float[n, 3] b) { a = MatMul(x, w) b = Neg(a) }",
            r"several outputs \(a, b\)",
        ),
        (
            "(float[n, 4] x) => (int64[n, 1] y) { z = MatMul(x, w) y = ArgMax<axis = 1>(z) }",
            "no float output",
        ),
        (
            "(float[n, 4] x) => (float[n, 1] y) { z = MatMul(x, w) y = ReduceMax<axes = [1]>(z) }",
            'use loss = "bce"',
        ),
        (
            "(float[n, 2, 4] x) => (float[n, 2, 3] y) { z = MatMul(x, w) y = Softmax<axis = 1>(z) }",
            "set model.class_axis",
        ),
    ],
)
def test_an_output_that_does_not_fit_is_refused(tmp_path, text, message):
    with pytest.raises(fedort.InputError, match=message):
        prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3)}))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(float[n, 3] scores) => (float[n, 3] loss) { loss = Abs(scores) }", "one output, a float scalar"),
        (
            "(float[n, 3] output) => (float loss) { loss = ReduceL1<keepdims = 0>(output) }",
            r"none of its inputs \(output\)",
        ),
    ],
)
def test_a_loss_graph_that_does_not_fit_is_refused(tmp_path, text, message):
    loss = write_model(tmp_path, text, {})
    onnx.checker.check_model(loss)
    with pytest.raises(fedort.InputError, match=f"{loss.name}: .*{message}"):
        prepared(tmp_path, loss=loss)


@pytest.mark.parametrize("ending", ["ArgMax<axis = 1>(scores)", "NonZero(scores)"])
def test_the_loss_may_read_an_inner_tensor(ending, tmp_path):
    text = f"(float[n, 4] x) => (int64[m, k] label) {{ scores = MatMul(x, w) label = {ending} }}"
    path = write_model(tmp_path, text, {"w": (w := randn(4, 3))})
    trainer = fedort.Trainer(prepared(tmp_path, path, loss={"output": "scores"}))
    assert trainer.step(BATCH) == pytest.approx(cross_entropy(BATCH[0] @ w, BATCH[1]), rel=1e-5)
    assert fedort.Predictor(exported(trainer, tmp_path)).output_names == ["label"]


def test_bce_takes_a_sigmoid_s_mean_over_time_as_a_probability(tmp_path):
    text = """(float[n, 5, 4] x) => (float[n, 1] y) {
        a = MatMul(x, w) p = Sigmoid(a) y = ReduceMean<axes = [1], keepdims = 0>(p)
    }"""
    x, w, labels = randn(6, 5, 4), randn(4, 1), np.arange(6)[:, None] % 2
    p = (1 / (1 + np.exp(-x @ w))).mean(axis=1)
    trainer = fedort.Trainer(prepared(tmp_path, write_model(tmp_path, text, {"w": w}), loss="bce"))
    assert trainer.step((x, labels)) == pytest.approx(-np.log(np.where(labels, p, 1 - p)).mean(), rel=1e-5)


COX = """(float[n, 1] risk, float[n, 1] time) => (float loss) {
    others = Transpose(time) at_risk = GreaterOrEqual(others, time) counted = Cast<to = 1>(at_risk)
    hazard = Exp(risk) total = MatMul(counted, hazard) log_total = Log(total)
    terms = Sub(log_total, risk) loss = ReduceMean<keepdims = 0>(terms)
}"""


def test_a_loss_that_couples_examples_is_evaluated_whole_or_says_that_it_is_not(
    tmp_path, monkeypatch, caplog
):
    path = write_model(
        tmp_path, "(float[n, 4] x) => (float[n, 1] risk) { risk = MatMul(x, w) }", {"w": randn(4, 1)}
    )
    trainer = fedort.Trainer(prepared(tmp_path, path, loss=write_model(tmp_path, COX, {})))
    x, time = randn(600, 4), randn(600, 1, seed=1)

    def cox(rows):
        risk = (x @ randn(4, 1))[rows].astype(np.float64)
        return np.mean(np.log((time[rows] <= time[rows].T) @ np.exp(risk)) - risk)

    assert trainer.evaluate({"x": x, "time": time})["loss"] == pytest.approx(cox(slice(None)), rel=1e-5)
    assert not caplog.records
    monkeypatch.setattr("fedort.engine.evaluator._COUPLED_LIMITS", (500, 2**20))
    halves = (cox(slice(300)) + cox(slice(300, None))) / 2
    assert trainer.evaluate({"x": x, "time": time})["loss"] == pytest.approx(halves, rel=1e-5)
    assert "the mean over batches of 300" in caplog.text


def test_a_loss_graph_that_is_a_mean_over_examples_is_evaluated_in_batches(tmp_path):
    text = (
        "(float[n, 3] scores) => (float loss) { s = Mul(scores, scores) loss = ReduceMean<keepdims = 0>(s) }"
    )
    assert not index_of(prepared(tmp_path, loss=write_model(tmp_path, text, {}))).couples_examples
