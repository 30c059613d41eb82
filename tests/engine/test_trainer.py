import itertools

import numpy as np
import pytest
from msgspec.structs import replace

import fedort
from fedort.config.settings import LocalSettings
from fedort.core.manifest import Manifest
from fedort.data.loading import load
from fedort.engine.compute import Compute
from fedort.engine.runtime import ort, training_module
from fedort.participant import Participant
from fedort.rounds.messages import Task
from fedort.store.bundle import Bundle
from tests.support.bundles import BATCH, MODELS, PYTORCH, TWO_LAYER_WEIGHTS, prepared, randn, write_model

OPTIMIZERS = {
    "sgd": {"lr": 0.1},
    "momentum": {"lr": 0.1, "momentum": 0.9},
    "decay": {"lr": 0.1, "weight_decay": 0.05},
    "momentum-and-decay": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.05},
    "adamw": {"optimizer": "adamw", "lr": 0.02},
    "adamw-tuned": {"optimizer": "adamw", "lr": 0.02, "betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.3},
    "adam": {"optimizer": "adam", "lr": 0.02, "weight_decay": 0.1},
    "nesterov": {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.05, "nesterov": True},
    "clipped": {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.05, "clip_norm": 0.7},
    "groups": {
        "optimizer": "adamw",
        "lr": 0.02,
        "weight_decay": 0.3,
        "groups": [{"match": "fc2.*", "lr": 0.05}, {"match": ["*.bias"], "weight_decay": 0}],
    },
}


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("trainer"))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_pytorch_and_start_afresh_when_reset(two_layers, name, fused, compute):
    trainer = fedort.Trainer(two_layers, fused=fused, **compute, **OPTIMIZERS[name])
    start = trainer.get_vector()
    for _ in range(2):
        trainer.fit(BATCH, epochs=10, batch_size=8)
        np.testing.assert_allclose(trainer.get_vector(), PYTORCH[f"optimizer/{name}"], rtol=0, atol=2e-6)
        trainer.set_vector(start)
        trainer.reset_optimizer()


@pytest.mark.parametrize("name", ["momentum", "adamw"])
def test_nothing_of_one_client_reaches_the_next(tmp_path, name, compute):
    text = """(float[n, 4] x) => (float[n, 3] y) {
        a = BatchNormalization(x, scale, shift, mean, var)
        on = Constant<value = bool {1}>()
        ratio = Constant<value = float {0.3}>()
        d = Dropout(a, ratio, on)
        y = MatMul(d, w)
    }"""
    weights = {"scale": randn(4), "shift": randn(4, seed=1), "mean": randn(4, seed=2), "w": randn(4, 3)}
    path = write_model(tmp_path, text, weights | {"var": np.ones(4, np.float32)})
    bundle = Bundle.open(prepared(tmp_path, path, batch_norm="train"))
    task = Task("train", 1, 0, LocalSettings(batch_size=4, **OPTIMIZERS[name]))
    start, data = bundle.initial_weights(), load(BATCH, bundle.signature)

    alone = Participant(bundle, Compute(**compute)).work(task, {"weights": start}, "b", data, {})[0]
    shared = Participant(bundle, Compute(**compute))
    other = shared.work(task, {"weights": start}, "a", data, {})[0]
    np.testing.assert_array_equal(
        shared.work(task, {"weights": start}, "b", data, {})[0].vectors["delta"], alone.vectors["delta"]
    )
    assert not np.array_equal(other.vectors["delta"], alone.vectors["delta"])


@pytest.mark.parametrize("fused", [True, False])
def test_every_manifest_entry_addresses_its_parameter(tmp_path, fused, compute):
    """The model interleaves weights with statistics, and its names are not in sorted order."""
    bundle = prepared(tmp_path, MODELS / "resnet_op17" / "model.onnx", batch_norm="train")
    trainer = fedort.Trainer(bundle, fused=fused, **compute)
    parameters = trainer.manifest.parameters
    assert {p.role for p in parameters} == {"weight", "statistic"}
    assert [p.name for p in parameters] != sorted(p.name for p in parameters)

    numbered = np.arange(trainer.manifest.size, dtype=np.float32)
    trainer.set_vector(numbered)
    for p in parameters:
        np.testing.assert_array_equal(
            trainer.weights[p.name], numbered[p.offset :][: p.size].reshape(p.shape)
        )
        trainer.weights[p.name] = -trainer.weights[p.name]
    np.testing.assert_array_equal(trainer.get_vector(), -numbered)


def test_a_vector_for_another_model_is_refused_by_its_first_difference(two_layers):
    trainer = fedort.Trainer(two_layers)
    first, second, third, fourth = trainer.manifest.parameters
    transposed = Manifest((first, second, replace(third, shape=(5, 3)), replace(fourth, name="other")))
    with pytest.raises(
        fedort.InputError, match=r"expected weight fc2.weight of shape \(3, 5\), got .* \(5, 3\)"
    ):
        trainer.set_vector(trainer.get_vector(), transposed)
    with pytest.raises(fedort.InputError, match="flat vector of 43 values"):
        trainer.set_vector(np.zeros(42))


def test_gradients_are_the_loss_s_own_and_can_be_changed_before_the_step(two_layers, compute):
    trainer = fedort.Trainer(two_layers, lr=0.5, weight_decay=0.1, **compute)
    w1, b1, w2, b2 = TWO_LAYER_WEIGHTS.values()
    scores = np.exp(np.tanh(BATCH[0] @ w1.T + b1) @ w2.T + b2)
    expected = (scores / scores.sum(1, keepdims=True) - np.eye(3)[BATCH[1]]).mean(0)
    for _ in range(2):  # they do not pile up
        assert trainer.backward(BATCH) == pytest.approx(PYTORCH["loss/cross-entropy/first"], rel=1e-6)
        np.testing.assert_allclose(trainer.gradients["fc2.bias"], expected, atol=1e-6)

    trainer.gradients["fc2.bias"] = [1, 0, -1]
    trainer.update()
    np.testing.assert_allclose(trainer.weights["fc2.bias"], b2 - 0.5 * ([1, 0, -1] + 0.1 * b2), atol=1e-6)


def test_a_callback_sees_each_step_and_can_change_the_rate_or_stop(two_layers, compute):
    trainer, seen = fedort.Trainer(two_layers, lr=0.1, **compute), []

    def watch(progress):
        seen.append((progress.steps, progress.examples, trainer.get_vector()))
        trainer.lr = 0 if progress.steps == 2 else 0.1
        return progress.steps == 4

    assert trainer.fit(BATCH, epochs=100, batch_size=3, on_step=watch).steps == 4
    assert [entry[:2] for entry in seen] == [(1, 3), (2, 6), (3, 8), (4, 11)]
    moved = [not np.array_equal(a[2], b[2]) for a, b in itertools.pairwise(seen)]
    assert moved == [True, False, True]


def test_mistakes_are_named(two_layers, engine):
    trainer = fedort.Trainer(two_layers, engine=engine)
    with pytest.raises(KeyError, match=r"did you mean fc1\.weight"):
        trainer.weights["fc1.wieght"]
    with pytest.raises(fedort.InputError, match=r"fc1.bias has shape \(5\), not \(1, 5\)"):
        trainer.weights["fc1.bias"] = np.zeros((1, 5))
    with pytest.raises(fedort.InputError, match="has 3 in row 0"):
        trainer.step((BATCH[0], BATCH[1] + 3))
    with pytest.raises(fedort.InputError, match="fused=False"):
        fedort.Trainer(two_layers, fused=True).backward(BATCH)
    with pytest.raises(fedort.InputError, match="momentum belongs to sgd"):
        fedort.Trainer(two_layers, optimizer="adamw", momentum=0.9)
    with pytest.raises(fedort.DivergedError):
        fedort.Trainer(two_layers, lr=1e38, weight_decay=10, engine=engine).fit(BATCH, epochs=5)


@pytest.mark.training
def test_a_bundle_trains_with_onnx_runtime_s_own_classes(two_layers):
    api, bundle = training_module("api"), Bundle.open(two_layers)
    state = api.CheckpointState.load_checkpoint(two_layers / "checkpoint")
    module = api.Module(two_layers / "training_model.onnx", state, two_layers / "eval_model.onnx")
    start = ort.OrtValue.ortvalue_from_numpy(bundle.initial_weights())
    module.copy_buffer_to_parameters(start._ortvalue, False)
    optimizer = api.Optimizer(two_layers / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(0.1)
    assert module.eval()(*BATCH)[0] == pytest.approx(PYTORCH["loss/cross-entropy/first"], rel=1e-6)
    for _ in range(10):
        module.train()(*BATCH)
        optimizer.step()
        module.lazy_reset_grad()
    np.testing.assert_allclose(
        module.get_contiguous_parameters().numpy(), PYTORCH["optimizer/sgd"], atol=2e-6
    )
