"""The self-check refuses, by name, what would train wrongly, and nothing else."""

from dataclasses import replace

import numpy as np
import pytest

import fedort
from fedort.core.errors import InputError
from fedort.graph.builder import op
from fedort.preparation import lowering
from fedort.preparation.checks import differences, gradient
from fedort.preparation.gradients.backward import RULES
from fedort.preparation.passes import composites, opset, padding
from tests.support.bundles import prepared, randn, write_model
from tests.support.graphs import N, parse, prepare

NETWORK = """conv = Conv<auto_pad="SAME_UPPER">(x, k) act = Tanh(conv) norm = LRN<size=3, alpha=0.5>(act)
    pool = MaxPool<kernel_shape=[2, 2]>(norm) flat = Flatten(pool) dense = MatMul(flat, w)
    soft = Softmax(dense) y = MatMul(soft, v)"""


def network(version=21):
    return parse(NETWORK, {"x": (N, 1, 3, 3)}, {"k": (3, 1, 3, 3), "w": (12, 4), "v": (4, 2)}, version)


def test_the_sound_network_passes(tmp_path):
    assert [weight.name for weight in prepare(network(), tmp_path).manifest.trainable] == ["k", "w", "v"]


def test_a_mend_that_is_switched_off_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(
        lowering, "FOR_GRADIENT", [r for r in lowering.FOR_GRADIENT if r is not padding.auto_pad]
    )
    with pytest.raises(InputError, match=r"node conv \(Conv\)"):
        prepare(network(), tmp_path)


@pytest.mark.parametrize(
    ("op_type", "node", "factor"),
    [
        ("Conv", "conv", 1.02),
        ("MatMul", "dense|y", 0.98),
        ("Tanh", "act", 1.1),
        ("Tanh", "act", 0.0),
        ("Tanh", "act", float("nan")),
        ("MaxPool", "pool", -1.0),
        ("Flatten", "flat", 0.9),
        ("Softmax", "soft", 0.9),
    ],
)
def test_a_rule_that_is_off_by_a_factor_is_caught(op_type, node, factor, tmp_path, monkeypatch):
    rule = RULES[op_type]
    monkeypatch.setitem(RULES, op_type, lambda s: rule(replace(s, gradients=[s.g * factor])))
    with pytest.raises(InputError, match=rf"node ({node}) \({op_type}\).*finite differences"):
        prepare(network(), tmp_path)


def test_a_rule_that_sends_the_gradient_to_the_wrong_places_is_caught(tmp_path, monkeypatch):
    rule = RULES["Flatten"]
    monkeypatch.setitem(RULES, "Flatten", lambda s: op.Transpose(rule(s), perm=[0, 1, 3, 2]))
    with pytest.raises(InputError, match=r"node flat \(Flatten\).*finite differences"):
        prepare(network(), tmp_path)


def test_a_wrong_pass_is_caught(tmp_path, monkeypatch):
    wrong = replace(composites.local_response_norm, change=lambda node: op.Identity(node.inputs[0]))
    monkeypatch.setattr(lowering, "FOR_GRADIENT", [wrong, *lowering.FOR_GRADIENT])
    with pytest.raises(InputError, match=r"node norm \(LRN\).*other values"):
        prepare(network(), tmp_path)


def test_a_wrong_opset_conversion_is_caught(tmp_path, monkeypatch):
    monkeypatch.delitem(opset._BECAME_INPUTS, "Clip")
    model = parse("m = MatMul(x, w) s = Clip<min=0.0>(m) y = MatMul(s, w)", {"x": (N, 3)}, {"w": (3, 3)}, 10)
    with pytest.raises(InputError, match=r"node s \(Clip\).*other values"):
        prepare(model, tmp_path)


@pytest.mark.parametrize("node", ["Det(m)", "Mystery(m)"])
def test_an_operator_without_a_gradient_is_refused(node, tmp_path):
    with pytest.raises(InputError, match=rf"node y \({node[:-3]}\).*Export the model without it"):
        prepare(parse(f"m = MatMul(x, w) y = {node}", {"x": (N, 2, 2)}, {"w": (2, 2)}), tmp_path)


ZEROS = np.zeros((3, 3), np.float32)


@pytest.mark.parametrize(
    ("body", "w"),
    [
        ("r = Relu(m) y = MatMul(r, v)", ZEROS),
        ("a = Abs(m) r = Max(a, m) y = MatMul(r, v)", ZEROS),
        ("a = Sub(m, 100.0) r = Relu(a) y = MatMul(r, v)", (3, 3)),
        ("a = Mul(m, 1000.0) r = Tanh(a) y = MatMul(r, v)", (3, 3)),
        ("n = RandomNormalLike(m) a = Mul(m, n) y = MatMul(a, v)", (3, 3)),
        ("a = Dropout(m, 0.9, True) y = MatMul(a, v)", (3, 3)),
        ("unused = Det(w) y = MatMul(m, v)", (3, 3)),
        ("a, unused = Split<axis=1>(m, [2, 1]) b = Pad(a, [0, 0, 0, 1]) y = MatMul(b, v)", (3, 3)),
        (
            "u = Unsqueeze(x, [1]) e = Expand(u, [3, 3]) d = Det(e) c = Unsqueeze(d, [1]) "
            "a = Add(m, c) y = MatMul(a, v)",
            (3, 3),
        ),
    ],
    ids=["on a kink", "ties", "dead", "saturated", "noise", "dropout", "dangling", "half used", "upstream"],
)
def test_no_false_alarm(body, w, tmp_path):
    model = parse(f"m = MatMul(x, w) {body}", {"x": (N, 3)}, {"w": w, "v": (3, 2)})
    trainer = fedort.Trainer(prepare(model, tmp_path, train=("w", "v")).folder)
    assert np.isfinite(trainer.backward({"x": np.ones((2, 3), np.float32)}))
    assert set(trainer.gradients) == {"w", "v"}


def test_a_model_that_divides_by_a_count_raises_no_false_alarm(tmp_path):
    text = """(float[n, 4] x, int64[n, 1] count) => (float[n, 3] y) {
        c = Cast<to = 1>(count) l = Log(c) scaled = Div(x, l) y = MatMul(scaled, w)
    }"""
    trainer = fedort.Trainer(prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3)})))
    assert trainer.step({"x": randn(2, 4), "count": [[5], [7]], "target": [0, 1]}) > 0


@pytest.mark.parametrize("factor", [1.0, 1.3])
def test_one_wrong_gradient_among_many_is_caught(factor, tmp_path, monkeypatch):
    layers = " ".join(
        f"m{at} = MatMul(h{at}, w{at}) t{at} = Tanh(m{at}) h{at + 1} = Add(h{at}, t{at})" for at in range(40)
    )
    weights = {f"w{at}": 0.1 * randn(3, 3, seed=at) for at in range(40)}
    model, rule, singly = (
        parse(f"h0 = Identity(x) {layers} y = Identity(h40)", {"x": (N, 3)}, weights),
        RULES["MatMul"],
        [],
    )
    monkeypatch.setitem(
        RULES, "MatMul", lambda s: [(r := rule(s))[0], r[1] * factor if s.node.name == "m17" else r[1]]
    )
    monkeypatch.setattr(gradient, "wrong_linear_step", lambda steps: None)
    monkeypatch.setattr(gradient, "agrees", lambda *given: singly.append(1) or differences.agrees(*given))
    if factor == 1:
        prepare(model, tmp_path)
        assert len(singly) < 20
    else:
        with pytest.raises(InputError, match="gradient of w17 disagrees"):
            prepare(model, tmp_path)
