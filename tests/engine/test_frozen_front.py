"""What comes before the first trained weight is computed once for each example, and changes no result."""

import numpy as np
import pytest

import fedort
from fedort.engine import frozen_front
from fedort.engine.frozen_front import FrozenFront
from tests.support.bundles import prepared, randn, write_model

HEAD = "y = Gemm(features, head) }"
FRONTS = {
    "convolutions": (
        "(float[n, 3, 16, 16] x) => (float[n, 3] y) { a = Conv(x, k1) r = Relu(a) b = Conv(r, k2)"
        " s = Sigmoid(b) p = GlobalAveragePool(s) features = Flatten(p) " + HEAD,
        {"k1": 0.2 * randn(16, 3, 3, 3), "k2": 0.2 * randn(20, 16, 3, 3)},
    ),
    "dense": (
        "(float[n, 3, 16, 16] x) => (float[n, 3] y) { f = Flatten(x) h = Gemm(f, w1) r = Relu(h)"
        " features = Gemm(r, w2) " + HEAD,
        {"w1": 0.03 * randn(768, 300), "w2": 0.05 * randn(300, 20)},
    ),
}
X, Y = randn(25, 3, 16, 16), np.arange(25) % 3


def bundle_with(folder, text, weights):
    return prepared(folder, write_model(folder, text, weights | {"head": randn(20, 3)}), train=["head"])


@pytest.fixture(scope="module", params=FRONTS)
def bundle(request, tmp_path_factory):
    return bundle_with(tmp_path_factory.mktemp("front"), *FRONTS[request.param])


@pytest.fixture
def computed(monkeypatch):
    """The examples that fronts have been run on, as their first values."""
    seen, run = [], FrozenFront._run
    monkeypatch.setattr(FrozenFront, "_run", lambda self, x: seen.extend({*x[0][:, 0, 0, 0]}) or run(self, x))
    return seen


def trained(bundle, **options):
    trainer = fedort.Trainer(bundle, lr=0.1, momentum=0.5, fused=True, **options)
    trainer.fit((X, Y), epochs=3, batch_size=8)
    return trainer


def times_each(computed):
    return {computed.count(value) for value in X[:, 0, 0, 0]}


def test_each_example_is_computed_once(bundle, engine, computed, monkeypatch):
    trainer = trained(bundle, engine=engine)
    assert times_each(computed) == {1}
    score = trainer.evaluate((X, Y))
    assert trainer.evaluate((X, Y)) == score and times_each(computed) == {2}  # evaluation has its own graph

    monkeypatch.setattr(frozen_front, "_OVERHEAD", np.inf)
    plain = trained(bundle, engine=engine)
    np.testing.assert_allclose(trainer.get_vector(), plain.get_vector(), rtol=0, atol=1e-5)
    assert plain.evaluate((X, Y)) == pytest.approx(score, rel=1e-5) and times_each(computed) == {2}


def test_a_full_memory_changes_no_bit(bundle, computed, monkeypatch):
    roomy = trained(bundle).get_vector()
    computed.clear()
    monkeypatch.setattr(frozen_front, "MAX_BYTES", 4000)
    np.testing.assert_array_equal(trained(bundle).get_vector(), roomy)
    assert times_each(computed) == {1, 3}


def test_augmented_examples_are_not_remembered(bundle, monkeypatch):
    monkeypatch.setattr(FrozenFront, "_recall", None)
    assert np.isfinite(trained(bundle, schema={"augment": ["flip"]}).get_vector()).all()


def test_a_front_that_mixes_examples_stays_in_the_graph(tmp_path, monkeypatch):
    text, weights = FRONTS["dense"]
    text = text.replace("r = Relu(h)", "m = ReduceMean<axes = [0]>(h) r = Sub(h, m)")
    monkeypatch.setattr(FrozenFront, "_recall", None)
    assert np.isfinite(trained(bundle_with(tmp_path, text, weights)).get_vector()).all()
