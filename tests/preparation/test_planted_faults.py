"""A wrong rewrite, planted at a random place in a small transformer, never gets past the self-check."""

import numpy as np
import pytest

import fedort
from fedort.graph.builder import op
from fedort.graph.nodes import building
from fedort.graph.structure import prune
from fedort.preparation import lowering
from tests.support.bundles import index_of, prepared, randn, write_model

# Untrained, as researchers export them: small matrices, zero biases and unit scales.
TRANSFORMER = """(int64[BATCH, 6] ids, int64[BATCH, 6] mask, int64[BATCH] length) => (float[BATCH, 3] y) {
    tokens = Gather(embedding, ids)
    placed = Add(tokens, "positions.weight")
    h = LayerNormalization(placed, "norm.weight", "norm.bias")
    q0 = MatMul(h, "q.weight") q = Add(q0, "q.bias")
    k = MatMul(h, "k.weight")
    v0 = MatMul(h, "v.weight") v = Add(v0, "v.bias")
    kt = Transpose<perm = [0, 2, 1]>(k) scores = MatMul(q, kt)
    seen = Cast<to = 9>(mask) keys = Unsqueeze(seen, middle)
    masked = Where(keys, scores, lowest) attention = Softmax(masked) mixed = MatMul(attention, v)
    out = MatMul(mixed, "out.weight") residual = Add(out, h)
    real = Equal(ids, pad) rows = Unsqueeze(real, last) kept = Where(rows, zero, residual)
    total = ReduceSum<keepdims = 0>(kept, middle)
    count = Cast<to = 1>(length) column = Unsqueeze(count, last) pooled = Div(total, column)
    logits = MatMul(pooled, "head.weight") y = Add(logits, "head.bias")
}"""
SQUARE = ["q.weight", "k.weight", "v.weight", "out.weight"]
WEIGHTS = {
    "embedding": randn(500, 8),
    "positions.weight": randn(6, 8) * 0.1,
    "norm.weight": np.ones(8, np.float32),
    **{name: np.zeros(8, np.float32) for name in ("norm.bias", "q.bias", "v.bias")},
    **{name: randn(8, 8, seed=at) * 0.3 for at, name in enumerate(SQUARE)},
    "head.weight": randn(8, 3),
    "head.bias": np.zeros(3, np.float32),
    "middle": np.array([1]),
    "last": np.array([-1]),
    "lowest": np.float32(-1e9),
    "zero": np.float32(0),
    "pad": np.int64(1),
}


def from_one_row(value, random):
    return op.Expand(op.Gather(value, [int(random.choice([0, -1]))]), op.Shape(value))


def from_the_next_row(value, _):
    return op.Concat(op.Slice(value, [1], [99], [0]), op.Slice(value, [0], [1], [0]), axis=0)


def as_if_padded_on_the_right(mask, _):
    return op.Less(np.arange(6), op.ReduceSum(op.Cast(mask, to=7), [1]))


def dropped(value, _):
    return value * 0.0


def transposed(value, _):
    return op.Transpose(value)


# Each fault, and the values in which it may be planted.
FAULTS = {
    from_one_row: ["seen", "real", "count", "attention"],
    from_the_next_row: ["seen", "real", "count", "k"],
    as_if_padded_on_the_right: ["seen"],
    dropped: ["positions.weight", "norm.bias", "q.bias", "v.bias", "head.bias", "out", "scores"],
    transposed: SQUARE,
}


def plant(monkeypatch, fault, name, random):
    make_differentiable = lowering.make_differentiable

    def wrongly(graph, *arguments):
        values = {v.name: v for node in graph for v in (*node.inputs, *node.outputs)}
        if name in values and not graph.meta.get("planted"):  # a loop over examples hides the value
            readers, graph.meta["planted"] = values[name].uses(), True
            with building(graph):
                wrong = fault(values[name], random)
            for node, at in readers:
                node.replace_input_with(at, wrong)
            prune(graph)
        make_differentiable(graph, *arguments)

    monkeypatch.setattr(lowering, "make_differentiable", wrongly)


def model(folder, batch):
    return write_model(folder, TRANSFORMER.replace("BATCH", str(batch)), WEIGHTS)


@pytest.mark.parametrize("batch", ["n", 1, 9])
def test_the_sound_model_passes_and_runs_batched(batch, tmp_path):
    assert not [
        note for note in index_of(prepared(tmp_path, model(tmp_path, batch))).guesses if "example" in note
    ]


@pytest.mark.parametrize(
    ("fault", "name"),
    [(fault, name) for fault, names in FAULTS.items() for name in names],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_planted_fault_is_caught(fault, name, tmp_path, monkeypatch):
    random = np.random.default_rng(list(f"{fault.__name__} {name}".encode()))
    plant(monkeypatch, fault, name, random)
    with pytest.raises(fedort.InputError, match=r"node \w* ?\(\w+\): once rewritten for training"):
        prepared(tmp_path, model(tmp_path, random.choice(["n", "9"])))


def test_a_leak_between_examples_is_caught_even_within_the_tolerance(tmp_path, monkeypatch):
    plant(monkeypatch, lambda value, _: value + 3e-4 * from_the_next_row(value, None), "pooled", None)
    with pytest.raises(fedort.InputError, match="depend on the others in its batch"):
        prepared(tmp_path, model(tmp_path, "n"))


def test_a_model_that_itself_mixes_examples_gets_a_note(tmp_path):
    text = "(float[t, 4] x) => (float[t, 3] y) { a = MatMul(x, w) y = CumSum(a, first) }"
    bundle = prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3), "first": np.int64(0)}))
    assert "depends on the others in its batch" in index_of(bundle).guesses[-1]
