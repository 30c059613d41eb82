"""BatchNorm in training and in inference mode, against NumPy."""

import numpy as np
import pytest

import fedort
from tests.support.bundles import MODELS, prepared, randn, write_model
from tests.support.graphs import N, assert_close, differences, draw, parse, prepare, score

STORED = {"mean": np.float32([0.3, -0.2]), "var": np.float32([0.5, 2.0])}
TRAINING = "y, m, v = BatchNormalization<training_mode=1, momentum=0.8>(a, w, b, mean, var)"
OLD_TRAINING = "y, m, v, sm, sv = BatchNormalization<momentum=0.8>(a, w, b, mean, var)"
INFERENCE = "y = BatchNormalization<momentum=0.8>(a, w, b, mean, var)"
IN_A_BRANCH = f"""y = If(True) <then_branch = yes () => (float[?,2,?] z) {{ {TRAINING.replace("y,", "z,")} }},
    else_branch = no () => (float[?,2,?] same) {{ same = Identity(a) }}>"""


def normalized(arrays, statistics=None):
    a = np.sin(arrays["x"] * arrays["k"])
    mean, var = statistics or (a.mean((0, 2)), a.var((0, 2)))
    return (a - mean[:, None]) / np.sqrt(var[:, None] + 1e-5) * arrays["w"][:, None] + arrays["b"][:, None]


@pytest.mark.parametrize(
    ("node", "opset", "setting", "trains"),
    [
        (TRAINING, 15, None, True),
        (OLD_TRAINING, 9, None, True),
        (INFERENCE, 15, None, False),
        (INFERENCE, 9, "train", True),
        (TRAINING, 15, "frozen", False),
        (IN_A_BRANCH, 15, None, True),
    ],
    ids=["training", "training in opset 9", "inference", "switched on", "switched off", "in a fixed branch"],
)
def test_batch_norm(node, opset, setting, trains, tmp_path):
    weights = draw({"k": (2, 1), "w": (2,), "b": (2,)}, np.random.default_rng(0))
    model = parse(f"s = Mul(x, k) a = Sin(s) {node}", {"x": (N, 2, "L")}, weights | STORED, opset)
    trainer = fedort.Trainer(prepare(model, tmp_path, train=tuple(weights), batch_norm=setting).folder)
    running = tuple(STORED.values())

    for shape in ((4, 2, 3), (1, 2, 7)):
        x = np.random.default_rng(1).uniform(-3, 3, shape).astype(np.float32)
        arrays = {name: array.astype(np.float64) for name, array in (weights | {"x": x}).items()}
        trainer.backward({"x": x})
        for name in weights:
            expected = differences(lambda a: normalized(a, None if trains else STORED.values()), arrays, name)
            assert_close(trainer.gradients[name], expected, name)
        if trains:
            a = np.sin(arrays["x"] * arrays["k"])
            running = (0.8 * running[0] + 0.2 * a.mean((0, 2)), 0.8 * running[1] + 0.2 * a.var((0, 2)))
            assert_close(np.stack([trainer.weights[name] for name in STORED]), np.stack(running))
        assert_close(trainer.evaluate({"x": x})["loss"], score(normalized(arrays, running)))
    assert ("mean" in set(trainer.weights)) == trains


DENSE_NORM = """(float[n, 4] x) => (float[n, 3] y) {
    a = MatMul(x, w) y = BatchNormalization(a, "bn.weight", "bn.bias", "bn.mean", "bn.var")
}"""


@pytest.fixture(scope="module")
def dense_norm(tmp_path_factory):
    folder, ones = tmp_path_factory.mktemp("dense-norm"), np.ones(3, np.float32)
    weights = {"w": randn(4, 3), "bn.weight": ones, "bn.bias": 0 * ones, "bn.mean": 0 * ones, "bn.var": ones}
    return prepared(folder, write_model(folder, DENSE_NORM, weights), loss="mse", batch_norm="train")


@pytest.mark.parametrize(("examples", "sizes"), [(9, [4, 4, 4]), (10, [4, 4, 2]), (3, [3])])
def test_a_last_batch_of_one_is_filled_up(examples, sizes, dense_norm):
    seen = [0]
    data = (randn(examples, 4), randn(examples, 3))
    fedort.Trainer(dense_norm).fit(
        data, epochs=2, batch_size=4, on_step=lambda done: seen.append(done.examples)
    )
    assert np.diff(seen).tolist() == sizes * 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"local.batch_size": 1}, "local.batch_size is 1"),
        ({"data.clients": 5}, "client-4: the number of training examples is 1"),
    ],
)
def test_batches_of_one_throughout_are_refused_at_the_start(overrides, message, dense_norm, tmp_path):
    np.savez(tmp_path / "data.npz", x=randn(9, 4), y=randn(9, 3))
    table = {
        "rounds": 1,
        "model": {"path": dense_norm},
        "data": {"train": tmp_path / "data.npz", "clients": 1},
    }
    with pytest.raises(fedort.InputError, match=f"{message}.*BatchNorm cannot train on one example"):
        fedort.simulate(fedort.Experiment.from_dict(table).override(overrides), tmp_path / "run")


def test_a_step_on_one_example_is_refused_unless_the_batch_norm_sees_a_picture(dense_norm, tmp_path):
    with pytest.raises(fedort.InputError, match="the batch size is 1"):
        fedort.Trainer(dense_norm).step((randn(1, 4), randn(1, 3)))
    data = {name: array[:1] for name, array in np.load(MODELS / "bn_train_op17" / "data.npz").items()}
    assert fedort.Trainer(prepared(tmp_path, MODELS / "bn_train_op17" / "model.onnx")).step(data) > 0
