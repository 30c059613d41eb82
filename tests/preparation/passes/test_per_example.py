"""A model whose fixed batch is built into its indices runs as a loop over the examples."""

import numpy as np
import pytest

import fedort
from fedort.config.settings import Loss
from fedort.core.errors import InputError
from tests.support.graphs import Case, N, parse, prepare

PICKED = "a = MatMul(x, w) first = Gather(a, 0) p = Gather(first, [2]) "  # as PyTorch writes a[0][[2]]
W = {"w": (4, 4)}


@pytest.mark.parametrize(
    ("body", "same_as"),
    [
        ("y = Tanh(p)", "p = Gather<axis=1>(a, 2) y = Tanh(p)"),
        (
            "s = Sin(p) y = ScatterND(a, [[0, 0]], s)",
            "p = Gather<axis=1>(a, [2]) s = Sin(p) r = Slice(a, [1], [99], [1]) y = Concat<axis=1>(s, r)",
        ),
    ],
    ids=["read", "written"],
)
@pytest.mark.parametrize("length", [3, "L"])
def test_it_trains_at_any_batch_size(body, same_as, length, tmp_path):
    same_as = "a = MatMul(x, w) " + same_as
    case = Case(PICKED + body, (1, length, 4), W, same_as=same_as, sizes=({N: 6, "L": 4}, {N: 1, "L": 7}))
    assert any("an example at a time" in line for line in case.check(tmp_path).index.rewrites)


def test_a_larger_fixed_batch_is_filled_with_copies_of_each_example(tmp_path):
    body = "a = MatMul(x, w) y = ScatterND(a, [[0, 0], [1, 0]], [[1.0, 2.0], [1.0, 2.0]])"
    same_as = "a = MatMul(x, w) y = Where([[True], [False], [False]], [1.0, 2.0], a)"
    case = Case(body, (2, 3, 4), {"w": (4, 2)}, same_as=same_as, sizes=({N: 5}, {N: 1}))
    assert any("an example at a time" in line for line in case.check(tmp_path).index.guesses)


def test_the_loss_still_looks_through_a_final_sigmoid(tmp_path):
    model = parse(PICKED + "y = Sigmoid(p)", {"x": (1, 3, 4)}, {"w": np.float32([[50], [0], [0], [0]])})
    trainer = fedort.Trainer(prepare(model, tmp_path, loss=(Loss(kind="bce"),)).folder)
    assert trainer.backward({"x": np.ones((2, 3, 4)), "y": np.zeros((2, 1))}) == pytest.approx(50)


def test_a_refusal_explains_the_loop(tmp_path):
    model = parse(PICKED + "y = Dropout(p, 0.5, True)", {"x": (1, 3, 4)}, W)
    with pytest.raises(InputError, match=r"node y \(Dropout\).*loop over examples.*dynamic first axis"):
        prepare(model, tmp_path)
