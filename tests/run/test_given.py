"""An experiment as a dict, with its model and data in memory. tests/pytorch has the modules."""

import numpy as np
import onnx
import pandas as pd
import pytest

import fedort
from tests.support import federation
from tests.support.federation import assert_same_weights, central_data, client_data, examples, untimed

EXPERIMENT = {"rounds": 3, "seed": 7, "local": {"epochs": 2, "batch_size": 8, "lr": 0.1}}
X, Y = examples(12, seed=3)


class Items:
    """A dataset, which may add noise to each item as it is read."""

    def __init__(self, x, y, noise=0.0):
        self.x, self.y, self.noise, self.random = x, y, noise, np.random.default_rng(0)

    def __len__(self):
        return len(self.y)

    def __getitem__(self, at):
        return self.x[at] + self.noise * self.random.random(), int(self.y[at])


@pytest.fixture
def cell(small_model, tmp_path):
    def run(tables=None, output="run", **given):
        given = {"model": onnx.load(small_model), "data": client_data(), "test": central_data()} | given
        return fedort.simulate(EXPERIMENT | (tables or {}), tmp_path / output, workers=1, **given)

    return run


def test_a_list_of_clients_trains_as_in_numpy(cell):
    tables = {"local": {"epochs": 2, "batch_size": 64, "lr": 0.1}, "stopping": {"metric": "test_loss"}}
    run = cell(tables, data=list(client_data().values()))
    weights = federation.numpy_fedavg(client_data(), [list(client_data())] * 3)[-1][0]
    assert_same_weights(run.weights(), weights, 1e-6)
    loss = federation.loss_and_accuracy(weights, *central_data())[0]
    assert run.metrics[-1]["test_loss"] == pytest.approx(loss, abs=1e-6)
    assert list(run.label_counts) == ["client-0", "client-1", "client-2"]


def test_every_form_of_a_client_s_data_gives_the_run_that_files_give(
    cell, finished_run, tmp_path, monkeypatch
):
    monkeypatch.setattr("fedort.data.partition.population.HOST_BYTES", 0)  # as if too large for memory
    ada, bob, cyd = client_data().values()
    np.save(tmp_path / "x.npy", cyd[0])
    mapped = {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": cyd[1]}
    data = {"cyd": mapped, "ada": Items(*ada), "bob": federation.save(tmp_path / "bob.npz", bob)}
    run = cell(data=data, test=Items(*central_data()))
    assert_same_weights(run.weights(), finished_run.weights())
    assert untimed(run.metrics) == untimed(finished_run.metrics)


def test_one_data_set_is_split_as_a_file_is(cell, tmp_path):
    x, y = examples(90, seed=2)
    tables = {"rounds": 1, "data": {"clients": 3, "partition": "shards"}}
    expected = cell(tables, "file", data=federation.save(tmp_path / "pooled.npz", (x, y))).weights()
    assert_same_weights(cell(tables, data=Items(x, y)).weights(), expected)
    for same in (x, y), [x, y], {"x": x, "y": y}, (x.tolist(), y.tolist()):  # or the resume would be refused
        assert len(cell(tables, data=same).metrics) == 1


def test_a_resume_goes_by_content(cell, finished_run, small_model, experiment_file, tmp_path):
    cell({"rounds": 1})
    relabelled, (x, y) = client_data(), central_data()
    relabelled["bob"][1][-1] = (relabelled["bob"][1][-1] + 1) % 3
    other = federation.initial_weights() | {"b2": np.zeros(3, np.float32)}
    for key, changed in (
        ("data.train", {"data": relabelled}),
        ("data.train", {"data": list(client_data().values())}),
        ("data.test", {"test": (x + 1e-3, y)}),
        ("model.path", {"model": onnx.load(federation.write_model(tmp_path / "other.onnx", other))}),
    ):
        with pytest.raises(fedort.InputError, match=f"cannot resume: {key} has other content"):
            cell(**changed)
    run = cell({"rounds": 2}, data={name: (x.astype(float), y) for name, (x, y) in client_data().items()})
    with pytest.raises(fedort.InputError, match="test was passed in Python; pass it again"):
        fedort.simulate(run.experiment, run.folder)
    run = fedort.simulate(experiment_file, run.folder, model=small_model, workers=1)
    assert_same_weights(run.weights(), finished_run.weights())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"data": []}, "data is empty"),
        ({"data": X}, "data must be a pair .*, not one array"),
        ({"data": [(X, Y), X]}, r"data\[1\] must be a pair .*, not one array"),
        ({"data": {"a": None}}, r"data\['a'\] must be .*, not NoneType"),
        ({"data": iter([(X, Y)])}, "simulate: data takes"),
        ({"data": list(zip(X, Y, strict=True))}, r"data\[0\] is one example, and data lists clients"),
        ({"data": [(X, X, Y)]}, "has 3 arrays; give them as a dict"),
        ({"data": {1: (X, Y), "1": (X, Y)}}, "distinct as text"),
        ({"data": [(X, Y), (X[:, :5], Y)]}, r"data\[1\]: array x has shape \(12, 5\), .* needs \(12, 6\)"),
        ({"data": {"a": (X, Y[:5])}}, r"data\['a'\]: the arrays must hold the same number"),
        ({"data": [Items(X, Y, noise=0.1)]}, r"data\[0\]: its items differ each time"),
        ({"test": (X, Y + 3)}, "test: array y has . in row 0: the model has 3 classes"),
        ({"test": X}, "test must be a pair"),
        ({"tables": {"data": {"clients": 2}}}, "data holds 3 clients, but data.clients is 2"),
        ({"tables": {"data": {"partition": "dirichlet"}}}, "data.partition splits one data set"),
        ({"tables": {"local": {"rate": 1}}}, "unknown key local.rate"),
        ({"model": onnx.ModelProto()}, "^the model: not an ONNX model"),
        ({"model": b"bytes"}, "simulate: model takes a ModelProto"),
        ({"model": None}, "model is required"),
        ({"example_input": X}, "only when the model is a PyTorch module"),
    ],
)
def test_bad_input_is_explained(wrong, message, cell, tmp_path):
    with pytest.raises(fedort.InputError, match=message):
        cell(**wrong)
    assert not (tmp_path / "run").exists()


def test_prepare_and_a_server_take_them_too(small_model, small_bundle, tmp_path):
    model = onnx.load(small_model)
    bundle = fedort.prepare(model, tmp_path / "bundle")
    assert federation.snapshot(bundle) == federation.snapshot(small_bundle)
    frozen = fedort.prepare({"rounds": 1, "model": {"freeze": "w1"}}, tmp_path / "frozen", model=model)
    assert list(fedort.Trainer(frozen).weights) == ["b1", "w2", "b2"]

    experiment = {"rounds": 1, "round": {"clients": 1}, "local": {"epochs": 2, "lr": 0.1}}
    with fedort.Server(
        experiment, tmp_path / "run", listen="127.0.0.1:0", model=model, test=(X, Y)
    ) as server:
        fedort.Client(server.address, (X, Y), id="ada").run()
        run = server.wait()
    weights = federation.numpy_fedavg({"ada": (X, Y)}, [["ada"]])[0][0]
    assert run.metrics[0]["test_loss"] == pytest.approx(
        federation.loss_and_accuracy(weights, X, Y)[0], abs=1e-6
    )


def test_a_sweep_refuses_what_is_in_memory(experiment_file, small_model, tmp_path):
    for name, value in ("model", onnx.load(small_model)), ("data", [(X, Y)]), ("test", (X, Y)):
        with pytest.raises(fedort.InputError, match=f"sweep takes no {name} argument"):
            fedort.sweep(experiment_file, tmp_path / "sweep", **{name: value})


def test_a_trainer_opens_a_run(finished_run, small_bundle, tmp_path):
    files = federation.snapshot(finished_run.folder)
    assert_same_weights(dict(fedort.Trainer(finished_run).weights), finished_run.weights())
    trainer, weights = fedort.Trainer(finished_run.folder, round=1, lr=0.5), finished_run.weights(1)
    for _ in range(2):
        logits = federation.forward(weights, X)[0] @ weights["w2"] + weights["b2"]
        np.testing.assert_allclose(trainer.predict(X), logits, atol=1e-5)
        trainer.fit((X, Y))
        weights = {name: weights[name] - 0.5 * g for name, g in federation.gradients(weights, X, Y).items()}
    np.testing.assert_array_equal(
        fedort.Predictor(trainer.export(tmp_path / "a.onnx"))(X), trainer.predict(X)
    )
    assert federation.snapshot(finished_run.folder) == files
    with pytest.raises(fedort.InputError, match="round 9 is not kept"):
        fedort.Trainer(finished_run, round=9)
    with pytest.raises(fedort.InputError, match="apply to a run, not to a bundle"):
        fedort.Trainer(small_bundle, round=1)


def test_a_trainer_has_the_run_s_schema_and_a_client_s_parameters(cell):
    def frame(x, y):
        return pd.DataFrame(x * 50 + 9, columns=list("abcdef")).assign(label=np.array(["p", "q", "r"])[y])

    data = {name: frame(*pair) for name, pair in client_data().items()}
    tables = {"rounds": 1, "data": {"standardize": True}, "strategy": {"personal": ["b2"]}}
    run = cell(tables, data=data, test=None)
    weights, pooled = run.weights(client="bob"), np.concatenate([x for x, _ in client_data().values()])
    # With one class only, and its columns reversed, this would give another schema by itself.
    x, y = X[Y == 2], Y[Y == 2]
    table, standard = frame(x, y).iloc[:, ::-1], (x - pooled.mean(axis=0)) / pooled.std(axis=0)
    trainer = fedort.Trainer(run, client="bob")
    logits = federation.forward(weights, standard)[0] @ weights["w2"] + weights["b2"]
    np.testing.assert_allclose(trainer.predict(table), logits, atol=1e-5)
    loss = federation.loss_and_accuracy(weights, standard, y)[0]
    assert trainer.evaluate(table)["loss"] == pytest.approx(loss, abs=1e-5)
