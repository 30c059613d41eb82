"""Finding sizes at which a model with free axes runs."""

import pytest

from fedort.core.errors import InputError
from fedort.data import samples
from fedort.preparation import sizes
from tests.support.graphs import Case, N, parse, prepare


@pytest.fixture
def tried(monkeypatch):
    """The size of each example that is drawn."""
    drawn, sample = [], samples.sample

    def watched(field, wanted, random):
        drawn.append(samples.example_size([field], wanted[1]))
        assert drawn[-1] < 10_000_000, "a sample that could exhaust memory"
        return sample(field, wanted, random)

    monkeypatch.setattr(sizes, "sample", watched)
    return drawn


def test_a_free_axis_with_one_size_that_works(tmp_path):
    Case("y = MatMul(x, w)", (N, "L"), {"w": (7, 2)}, sizes=({N: 2, "L": 7},)).check(tmp_path)


def test_a_volume_that_fits_no_size_is_refused_without_huge_samples(tmp_path, tried):
    model = parse("y = MatMul(x, w)", {"x": (N, "D", "H", "W")}, {"w": (1000, 2)})
    with pytest.raises(InputError, match=r"node y \(MatMul\).*model.input_shape"):
        prepare(model, tmp_path)
    assert len(tried) > 1


def test_an_unknown_operator_is_not_tried_at_other_sizes(tmp_path, tried):
    model = parse("a = Mul(x, w) y = Mystery(a)", {"x": (N, "L")}, {"w": (1,)})
    with pytest.raises(InputError, match=r"node y \(Mystery\).*does not support it"):
        prepare(model, tmp_path)
    assert len(tried) == 1


def test_the_search_goes_by_what_the_model_makes_of_its_input(tmp_path, tried, monkeypatch):
    monkeypatch.setattr(sizes, "_TRIAL_BYTES", 2**22)
    model = parse(
        "wide = Conv(x, k) y = MatMul(wide, w)", {"x": (N, 1, "H", "W")}, {"k": (64, 1, 1, 1), "w": (1000, 2)}
    )
    with pytest.raises(InputError, match=r"set model.input_shape .* x = \(1, any, any\)"):
        prepare(model, tmp_path / "free")
    assert max(tried) == 64 * 64  # at 96 × 96, the Conv's output for two examples is over the bound
    assert prepare(model, tmp_path / "given", input_shape=(1, 2, 1000)).signature[0].shape == (1, 2, 1000)


def test_the_search_ends_after_so_much_work(tmp_path, tried, monkeypatch):
    monkeypatch.setattr(sizes, "_SEARCH_BYTES", 2 * 4 * (32 + 64) - 1)
    with pytest.raises(InputError, match=r"model.input_shape"):
        prepare(parse("a = Tanh(x) y = MatMul(a, w)", {"x": (N, "L")}, {"w": (7, 2)}), tmp_path)
    assert tried == [32, 64]
