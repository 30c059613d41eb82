"""If, Loop and sequences. The reference runs an equivalent without them wherever there is a short one."""

import pytest

from fedort.core.errors import InputError
from fedort.preparation.tracing import trace
from tests.support.graphs import Case, N, parse, prepare

FIXED, FREE, W = (N, 3, 2), (N, "L", 2), {"w": (2, 2)}
LENGTH = "lengths = Shape(x) n = Gather(lengths, 1) h0 = ReduceMean<keepdims=0>(x, [1])"
CELL = "item = Gather<axis=1>(x, i) mixed = MatMul(h, w) total = Add(mixed, item) next = Tanh(total)"
AS_SCAN = f"""{LENGTH} t = Transpose<perm=[1, 0, 2]>(x) last, all = Scan<num_scan_inputs=1, body = cell
    (float[?,2] h, float[?,2] item) => (float[?,2] next, float[?,2] out)
    {{ mixed = MatMul(h, w) total = Add(mixed, item) next = Tanh(total) out = Sin(next) }}>(h0, t)"""


def branch(then="a = MatMul(x, w)", otherwise="b = Sin(x)"):
    return f"""y = If(c) <then_branch = yes () => (float[?,?,?] a) {{ {then} }},
        else_branch = no () => (float[?,?,?] b) {{ {otherwise} }}>"""


def loop(cell=CELL, condition="on = Identity(going)", limit="n"):
    return f"""{LENGTH} last, all = Loop({limit}, True, h0) <body = turn (int64 i, bool going, float[?,2] h)
        => (bool on, float[?,2] next, float[?,2] out) {{ {cell} {condition} out = Sin(next) }}>"""


@pytest.mark.parametrize(("size", "same_as"), [(2, "y = MatMul(x, w)"), (1, "y = Sin(x)")])
def test_an_if_on_a_fixed_size_becomes_its_branch(size, same_as, tmp_path):
    body = f"s = Shape<start=2>(x) c = Equal(s, [{size}]) {branch()}"
    bundle = Case(body, FIXED, W, same_as=same_as).check(tmp_path)
    assert bundle.index.rewrites["If on a fixed condition replaced by its branch"] == 1


def test_an_if_on_a_free_size_keeps_both_branches(tmp_path):
    """Both traced sizes take the first branch, and a length of 5 the second."""
    Case(f"s = Shape(x) n = Gather(s, 1) c = Greater(n, 6) {branch()}", FREE, W).check(tmp_path)


def test_passes_reach_into_a_branch(tmp_path):
    then = 'a = Conv<auto_pad="SAME_LOWER">(x, w)'
    body = f"m = ReduceMax<keepdims=0>(x) c = Greater(m, 0.0) {branch(then)}"
    Case(body, FIXED, {"w": (3, 3, 2)}, same_as=then.replace("a =", "y =")).check(tmp_path)


@pytest.mark.parametrize("result", ["last", "all"])
@pytest.mark.parametrize(
    ("x", "rewrite"), [(FIXED, "Loop of a fixed length unrolled"), (FREE, "Loop as a Scan")], ids=str
)
def test_a_counted_loop(x, rewrite, result, tmp_path):
    end = f" y = Identity({result})"
    assert Case(loop() + end, x, W, same_as=AS_SCAN + end).check(tmp_path).index.rewrites[rewrite] == 1


def test_a_while_loop_with_its_own_counter_and_weights_as_states(tmp_path):
    """As Keras's recurrent layers are exported."""
    body = f"""{LENGTH} c, last, same, y = Loop("", True, 0, h0, w) <body = turn
        (int64 unused, bool going, int64 i, float[?,2] h, float[2,2] m) =>
        (bool on, int64 j, float[?,2] next, float[2,2] kept, float[?,2] out)
        {{ {CELL.replace("h, w", "h, m")} j = Add(i, 1) on = Less(j, n)
        kept = Identity(m) out = Sin(next) }}>"""
    Case(body, FREE, W, same_as=AS_SCAN + " y = Identity(all)").check(tmp_path)


def test_a_loop_that_the_data_ends(tmp_path):
    body = """y = Loop(50, True, x) <body = turn (int64 i, bool going, float[?,?,?] h) =>
        (bool on, float[?,?,?] next) { grown = Mul(h, 1.5) next = Add(grown, w)
        top = ReduceL2<keepdims=0>(next) on = Less(top, 20.0) }>"""
    Case(body, FIXED, {"w": (2,)}).check(tmp_path)


@pytest.mark.parametrize(
    ("joining", "same_as"),
    [
        ("axis=1, new_axis=1", "y = Transpose<perm=[1, 0, 2]>(all)"),
        ("axis=-1", "y = Transpose<perm=[1, 0, 2]>(all)"),
        ("axis=0", "y = Identity(all)"),
    ],
)
def test_a_loop_that_appends_to_a_list(joining, same_as, tmp_path):
    body = f"""{LENGTH} empty = SequenceEmpty() last, list = Loop(n, True, h0, empty) <body = turn
        (int64 i, bool going, float[?,2] h, seq(float[?,2]) items) =>
        (bool on, float[?,2] next, seq(float[?,2]) more)
        {{ {CELL} on = Identity(going) out = Sin(next) more = SequenceInsert(items, out) }}>
        y = ConcatFromSequence<{joining}>(list)"""
    Case(body, FREE, W, same_as=f"{AS_SCAN} {same_as}", sizes=({N: 2, "L": 3},)).check(tmp_path)


def test_a_loop_over_the_batch(tmp_path):
    """As PyTorch exports EmbeddingBag."""
    body = """s = Shape(x) n = Gather(s, 0) y = Loop(n, True) <body = turn (int64 i, bool going) =>
        (bool on, float[?,2] out) { on = Identity(going) start = Unsqueeze(i, [0]) end = Add(start, 1)
        rows = Slice(x, start, end) bag = ReduceSum<keepdims=0>(rows, [1]) out = MatMul(bag, w) }>"""
    Case(body, FIXED, W, same_as="bag = ReduceSum(x, [1]) y = MatMul(bag, w)").check(tmp_path)


@pytest.mark.parametrize(
    ("body", "same_as"),
    [
        ("s = SplitToSequence<axis=1, keepdims=0>(x) y = SequenceAt(s, -1)", "y = Gather<axis=1>(x, 2)"),
        ("s = SplitToSequence<axis=1>(x, 2) y = SequenceAt(s, 1)", "y = Gather<axis=1>(x, [2])"),
        ("s = SplitToSequence<axis=1>(x, [1, 2]) y = SequenceAt(s, 1)", "y = Gather<axis=1>(x, [1, 2])"),
        (
            "a = Sin(x) s = SequenceConstruct(x, a) t = SequenceInsert(s, x) "
            "y = ConcatFromSequence<axis=-1, new_axis=1>(t)",
            "u = Unsqueeze(x, [-1]) a = Sin(u) y = Concat<axis=-1>(u, a, u)",
        ),
    ],
)
def test_sequences(body, same_as, tmp_path):
    Case(body, FIXED, same_as=same_as).check(tmp_path)


def test_a_squeeze_without_axes_keeps_a_batch_of_one(tmp_path):
    body = "a = Squeeze(x) y = Softmax<axis=1>(a)"
    Case(body, (N, 3, 1), same_as="y = Softmax<axis=1>(x)").check(tmp_path)


def refusal(body, folder):
    with pytest.raises(InputError) as caught:
        prepare(parse(body, {"x": FREE}, W), folder, train=("w",))
    return str(caught.value)


def test_an_endless_loop_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "_PATIENCE", 0.01)
    body = loop("mixed = MatMul(h, w) next = Tanh(mixed)", limit='""') + " y = Identity(last)"
    assert "node last (Loop): it does not end" in refusal(body, tmp_path)


def test_a_loop_that_makes_no_turn_on_the_samples_is_refused(tmp_path):
    assert "node last (Loop): it makes no turn" in refusal(loop(limit="0") + " y = Identity(last)", tmp_path)


def test_a_loop_whose_state_grows_is_refused(tmp_path):
    body = f"""{LENGTH} y = Loop(n, True, h0) <body = turn (int64 i, bool going, float[?,2] h) =>
        (bool on, float[?,2] next) {{ on = Identity(going) next = Concat<axis=0>(h, w) }}>"""
    assert "node y (Loop)" in refusal(body, tmp_path)


@pytest.mark.parametrize(
    ("layer", "way_out"),
    [
        ("next = Dropout(m, 0.5, True)", "switched off"),
        (
            "next, a, b = BatchNormalization<training_mode=1>(m, [1.0, 2.0], [0.0, 1.0], "
            "[0.0, 0.0], [1.0, 1.0])",
            "model.batch_norm",
        ),
    ],
)
def test_a_layer_that_cannot_train_inside_a_loop_is_refused(layer, way_out, tmp_path):
    message = refusal(loop(f"m = MatMul(h, w) {layer}") + " y = Identity(last)", tmp_path)
    assert "(Loop)" in message
    assert way_out in message
