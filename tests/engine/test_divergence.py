"""Training that diverges in its first steps names the node at which that began."""

from pathlib import Path

import numpy as np
import pytest

import fedort
from tests.support.bundles import prepared, randn, write_model

CONSTANTS = {"w": np.abs(randn(4, 3)), "zero": np.float32(0), "low": np.float32(-np.inf)}
X = np.abs(randn(8, 4))


def model(folder, body):
    return write_model(folder, f"(float[n, 4] x) => (float[n, 3] y) {{ {body} }}", CONSTANTS)


@pytest.mark.parametrize(
    ("body", "x", "place"),
    [
        ("[culprit] a = Log(x) b = MatMul(a, w) y = Tanh(b)", -X, r"node culprit \(Log\)"),
        ("[culprit] a = Log(x) b = Mul(a, x) y = MatMul(b, w)", 0 * X, r"node culprit \(Log\)"),
        (
            "s = MatMul(x, w) c = Greater(s, zero) m = Where(c, s, low) [culprit] y = Softmax(m)",
            -X,
            r"node culprit \(Softmax\)",
        ),
        (
            "s = MatMul(x, w) c = Cos(s) [culprit] y = Acos(c)",
            0 * X,
            r"the gradient of node culprit \(Acos\)",
        ),
    ],
    ids=["NaN", "infinity", "masked", "gradient"],
)
def test_the_data_s_fault_is_not_blamed_on_the_learning_rate(body, x, place, engine, tmp_path):
    trainer = fedort.Trainer(prepared(tmp_path, model(tmp_path, body), loss="mse"), engine=engine, fused=True)
    with pytest.raises(fedort.DivergedError, match=f"step 1, at {place}.*learning rate is not the cause"):
        trainer.fit((x, np.ones((8, 3))), epochs=2)


def test_a_bundle_from_release_1_names_a_node_too(engine):
    trainer = fedort.Trainer(Path(__file__).parents[1] / "formats/1/bundle", engine=engine)
    with pytest.raises(fedort.DivergedError, match=r"step 1, at node \w* ?\(Gemm\)"):
        trainer.fit((np.full((8, 6), 3e38), np.zeros(8)), epochs=2)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_simulation_names_the_step_and_the_node(workers, tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=np.full((8, 3), 1e4))
    table = {
        "rounds": 1,
        "model": {"path": model(tmp_path, "s = MatMul(x, w) [growth] y = Exp(s)"), "loss": "mse"},
        "data": {"train": tmp_path / "data.npz", "clients": 2},
        "local": {"steps": 5, "lr": 1},
    }
    with pytest.raises(
        fedort.DivergedError, match=r"round 1.*step 2, at node growth \(Exp\).*lower local.lr"
    ):
        fedort.simulate(fedort.Experiment.from_dict(table), tmp_path / "run", workers=workers)
