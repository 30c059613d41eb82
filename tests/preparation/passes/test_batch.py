"""A model exported with a fixed batch trains at any batch size."""

import pytest

from fedort.core.errors import InputError
from tests.support.graphs import Case, N, parse, prepare

# Each body for a fixed batch of n, and an equivalent for any batch.
BODIES = [
    ("y = Reshape(a, [{n}, 12])", "y = Flatten(a)"),
    ("y = Reshape(a, [{n}, -1])", "y = Flatten(a)"),
    ("r = Reshape(a, [{rows}, 4]) s = Softmax(r) y = Reshape(s, [{n}, 3, 4])", "y = Softmax(a)"),
    (
        "t = Transpose<perm=[1, 0, 2]>(a) h = Reshape(t, [3, {heads}, 2]) s = Softmax<axis=0>(h) "
        "r = Reshape(s, [3, {n}, 4]) y = Transpose<perm=[1, 0, 2]>(r)",
        "y = Softmax<axis=1>(a)",
    ),
    ("m = ReduceMean(a, [1]) y = Expand(m, [{n}, 2, 4])", "m = ReduceMean(a, [1]) y = Expand(m, [2, 4])"),
    (
        "token = Expand(w, [{n}, 4, 4]) y = Concat<axis=1>(token, a)",
        "z = Gather<axis=1>(a, [0, 0, 0, 0]) o = Mul(z, 0.0) token = Add(o, w) y = Concat<axis=1>(token, a)",
    ),
    ('y = Resize(a, "", "", [{n}, 3, 8])', 'y = Resize(a, "", [1.0, 1.0, 2.0])'),
    ("m = ReduceMean(a, [1]) s = Squeeze(m) y = Softmax(s)", "m = ReduceMean(a, [1]) y = Softmax(m)"),
    ("ones = Expand(1.0, [{n}, 1, 1]) y = Add(a, ones)", "y = Add(a, 1.0)"),
]


@pytest.mark.parametrize("n", [1, 4])
@pytest.mark.parametrize(("body", "same_as"), BODIES)
def test_freed(body, same_as, n, tmp_path):
    start, body = "a = MatMul(x, w) ", body.format(n=n, rows=3 * n, heads=2 * n)
    case = Case(start + body, (n, 3, 4), {"w": (4, 4)}, same_as=start + same_as, sizes=({N: 6}, {N: 1}))
    assert case.check(tmp_path).index.rewrites[f"batch size freed from {n}"] == 1


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize(
    "picking",
    [
        "p = GatherND(a, {pairs})",
        "f = Reshape(a, [-1, 4]) starts = Mul({rows}, 3) places = Add(starts, [2, 0]) p = Gather(f, places)",
    ],
    ids=["dynamo", "TorchScript"],
)
def test_indexing_by_a_folded_range_of_examples_runs_batched(picking, n, tmp_path):
    picking = picking.format(pairs=[[[at, 2], [at, 0]] for at in range(n)], rows=[[at] for at in range(n)])
    body, same_as = (f"a = MatMul(x, w) {p} y = Tanh(p)" for p in (picking, "p = Gather<axis=1>(a, [2, 0])"))
    case = Case(body, (n, 3, 4), {"w": (4, 4)}, same_as=same_as, sizes=({N: 7}, {N: 1}))
    assert case.check(tmp_path).index.rewrites[f"batch size freed from {n}"] == 1


@pytest.mark.parametrize(
    ("body", "w"),
    [("y = Mul(x, w)", (4, 3)), ("a = Mul(x, w) y = Add(a, [[1.0], [2.0], [3.0], [4.0]])", (3,))],
    ids=["a weight for each example", "examples treated differently"],
)
def test_a_batch_that_cannot_be_freed_is_refused(body, w, tmp_path):
    with pytest.raises(InputError, match=r"node y .*dynamic first axis"):
        prepare(parse(body, {"x": (4, 3)}, {"w": w}), tmp_path, train=("w",))


def test_an_output_that_keeps_the_fixed_size_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"output y keeps that size.*dynamic first axis"):
        prepare(parse("a = MatMul(x, w) y = Slice(a, [0], [9], [0])", {"x": (9, 3)}, {"w": (3, 3)}), tmp_path)
