"""Values that an exporter repeated train as the one parameter that they came from."""

import numpy as np
import pytest

import fedort
from tests.support.bundles import exported, initializers, prepared, randn, write_model

TABLE, DISTANCES = randn(5, 2), np.subtract.outer(np.arange(3), np.arange(3)) + 2


def folded(batch):
    return np.broadcast_to(TABLE[DISTANCES], (batch, 3, 3, 2))


def trained(folder, batch, operand, weights, **settings):
    text = f"(float[{batch}, 3, 3, 2] x) => (float[{batch}, 3, 3, 2] y) {{ h = MatMul(x, w) {operand} }}"
    path = write_model(folder, text, weights | {"w": randn(2, 2)})
    trainer = fedort.Trainer(prepared(folder, path, loss="mse", **settings), lr=0.5)
    trainer.fit((randn(5, 3, 3, 2), randn(5, 3, 3, 2, seed=1)), epochs=3)
    return initializers(exported(trainer, folder))


@pytest.mark.parametrize("batch", [1, 2])
def test_a_folded_lookup_trains_as_its_table_would(batch, tmp_path):
    table = {"table.weight": TABLE, "distances": DISTANCES}
    expected = trained(tmp_path, "n", 'bias = Gather("table.weight", distances) y = Add(h, bias)', table)
    found = trained(tmp_path, batch, 'y = Add(h, "onnx::Add_1")', {"onnx::Add_1": folded(batch)})
    looked_up = np.broadcast_to(expected["table.weight"][DISTANCES], (batch, 3, 3, 2))
    assert np.abs(looked_up - folded(batch)).min() > 1e-3
    np.testing.assert_allclose(found["onnx::Add_1"], looked_up, atol=1e-6)


def test_untie_lets_the_copies_train_apart(tmp_path):
    found = trained(tmp_path, 1, 'y = Add(h, "onnx::Add_1")', {"onnx::Add_1": folded(1)}, untie="onnx::Add_1")
    assert len(np.unique(found["onnx::Add_1"])) == 18
