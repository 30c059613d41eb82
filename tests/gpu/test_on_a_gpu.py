"""What a GPU computes. CI runs the quick ones on WebGPU's software adapter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fedort
from fedort.engine.gpu import resident, rewrites, transfers
from fedort.engine.gpu.device import named_gpu
from fedort.engine.tensors import Bank
from fedort.graph.builder import op
from tests.support import federation
from tests.support.bundles import MODELS, prepared, randn, write_model
from tests.support.cases import CASES, assert_as_expected, bundle_of, train_case
from tests.support.engines import GPU
from tests.support.federation import assert_same_weights

pytestmark = pytest.mark.gpu

STRATEGIES = [
    "fedprox", "scaffold", "fednova", "feddyn", "ditto", "moon", "fedsam", "pfedme", "mimelite", "qfedavg",
]  # fmt: skip
NOISY = """(float[n, 4] x) => (float[n, 3] y) {
    h = MatMul(x, a)
    on = Constant<value = bool {1}>()
    ratio = Constant<value = float {0.3}>()
    d = Dropout(h, ratio, on)
    y = MatMul(d, b)
}"""


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_every_model_trains_as_in_its_own_framework(case, engine, tmp_path):
    trained = train_case(case, bundle_of(case), tmp_path / "trained.onnx", engine=engine, device=GPU)
    assert_as_expected(case, trained)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        *({"strategy.name": name} for name in STRATEGIES),
        {
            "local": {
                "optimizer": "adam",
                "lr": 0.01,
                "clip_norm": 0.5,
                "batch_size": 8,
                "micro_batch_size": 3,
            }
        },
        {"strategy.name": "fedrep", "strategy.personal": ["w2", "b2"]},
        {"evaluation.metrics": ["f1"], "data.holdout": 0.2},
        {"privacy": {"unit": "example", "clip": 1.0, "noise_multiplier": 1.0}},
    ],
    ids=str,
)
def test_an_algorithm_gives_what_it_does_on_the_cpu(simulate, engine, overrides):
    run, expected = simulate(overrides, engine=engine, device=GPU), simulate(overrides, "cpu")
    assert_same_weights(run.weights(), expected.weights(), 1e-5)
    assert run.metrics[-1]["test_loss"] == pytest.approx(expected.metrics[-1]["test_loss"], abs=1e-5)


def test_dropout_drops_what_it_does_on_the_cpu(engine, tmp_path):
    bundle = prepared(tmp_path, write_model(tmp_path, NOISY, {"a": randn(4, 300), "b": randn(300, 3) / 20}))
    batch, results = (randn(32, 4), np.arange(32) % 3), []
    for device in "cpu", GPU:
        trainer = fedort.Trainer(bundle, lr=0.1, engine=engine, device=device)
        results.append([trainer.step(batch) for _ in range(3)])
    assert results[1] == pytest.approx(results[0], abs=1e-5)


@pytest.mark.parametrize("largest", [transfers.LARGEST_BUFFER, 40])
def test_a_bank_keeps_its_values(largest, monkeypatch):
    monkeypatch.setattr(transfers, "LARGEST_BUFFER", largest)
    shapes, values = {"a": (2, 3), "scalar": (), "none": (0, 2), "b": (17,), "c": (1, 1, 2)}, randn(26)
    bank = Bank(shapes, named_gpu(GPU))
    assert not bank.read().any()
    bank.write(values)
    np.testing.assert_array_equal(bank.read(), values)
    np.testing.assert_array_equal(bank.tensors["b"].numpy(), values[7:24])
    bank.write(2.0)
    assert bank.read().tolist() == [2] * 26


@pytest.mark.parametrize(("megabytes", "sent"), [("", 2), ("0", 0)])
def test_data_is_sent_once_and_known_by_its_content(small_bundle, engine, megabytes, sent, monkeypatch):
    monkeypatch.setenv(resident.LIMIT, megabytes)
    (x, y), results = federation.examples(50, seed=0), []
    for device in "cpu", GPU:
        trainer, changing = fedort.Trainer(small_bundle, engine=engine, device=device), x.copy()
        for factor in 1, 1, 2:
            changing *= factor
            trainer.fit((changing, y), batch_size=8)
        results.append([*trainer.get_vector(), trainer.evaluate((changing, y))["loss"]])
    assert results[1] == pytest.approx(results[0], abs=1e-5)
    assert len(trainer._module._resident._held) == sent


def test_a_model_that_a_gpu_gets_wrong_is_refused_by_name(tmp_path, monkeypatch):
    text = "(float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, w) [bend] y = Tanh(h) }"
    bundle = prepared(tmp_path, write_model(tmp_path, text, {"w": randn(4, 3)}))
    monkeypatch.setattr(rewrites, "_ALWAYS", [("Tanh", lambda node: op.Sigmoid(node.x))])
    with pytest.raises(fedort.InputError, match=r"bend \(Tanh\) comes out differently there"):
        fedort.Trainer(bundle, device=GPU)


@pytest.mark.slow
def test_threads_can_share_a_gpu(small_bundle):
    def train(_):
        trainer, data = fedort.Trainer(small_bundle, fused=True, device=GPU), federation.examples(40, seed=0)
        trainer.fit(data, batch_size=8)
        return trainer.evaluate(data)["loss"]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(60))) == pytest.approx([train(0)] * 60, abs=1e-6)


@pytest.mark.slow
def test_an_input_that_is_its_own_target_can_be_scored(tmp_path):
    model = write_model(
        tmp_path, "(float[n, 4] x) => (float[n, 4] y) { y = MatMul(x, w) }", {"w": randn(4, 4)}
    )
    np.savez(data := tmp_path / "data.npz", x=randn(20, 4))
    table = {"rounds": 1, "model": {"path": str(model), "loss": [{"kind": "mse", "target": "x"}]}}
    table |= {
        "data": {"train": str(data), "test": str(data), "clients": 1},
        "evaluation": {"metrics": ["mae"]},
    }
    runs = [
        fedort.simulate(table, tmp_path / str(at), workers=1, device=d) for at, d in enumerate(["cpu", GPU])
    ]
    assert runs[1].metrics[0]["test_mae"] == pytest.approx(runs[0].metrics[0]["test_mae"], abs=1e-5)


def test_a_device_downloads_all_that_the_check_needs(serve):
    bundle, data = bundle_of(MODELS / "avg_k2"), MODELS / "avg_k2/data.npz"
    assert list(bundle.glob("*_portable_model.onnx"))  # a form for the CPU
    server = serve({"model.path": str(bundle), "data.test": str(data)})
    assert fedort.Client(server.address, data, device=GPU).run()
