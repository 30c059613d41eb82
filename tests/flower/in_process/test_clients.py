"""fedort's clients under Flower's strategies, against fedort's simulator and against NumPy."""

import shutil

import cloudpickle
import numpy as np
import onnx
import pytest
from flwr.app import ConfigRecord
from flwr.serverapp.strategy import FedAvg, FedProx, Result

import fedort
from fedort.core.files import cache_folder
from fedort.flower import NumPyClient, client_app, evaluate_fn, export, initial_arrays
from fedort.flower.model import FlowerModel
from fedort.flower.records import to_arrays
from fedort.preparation import cache
from tests.flower.nodes import ask, context, federate
from tests.support import federation
from tests.support.bundles import initializers
from tests.support.federation import assert_same_weights

FULL = {"local.batch_size": 64}
START = federation.initial_weights()


@pytest.fixture
def load(experiment_file):
    return lambda overrides=None: fedort.Experiment.load(experiment_file, overrides)


def in_flower(experiment, strategy=None, **options):
    apps = [client_app(experiment)] * 3
    return federate(strategy or FedAvg(), apps, initial_arrays(experiment), **options)


def by_hand(client, **options):
    return federation.numpy_fedavg(federation.client_data(), [[client]], **options)[0]


def test_shuffles_schedule_holdout_schema_and_metrics_are_a_simulation_s(load, simulate, tmp_path):
    settings = {"data.train": "pooled.npz", "data.clients": 3, "data.partition": "dirichlet"}
    settings |= {"data.holdout": 0.25, "data.standardize": True, "local.schedule": "cosine"}
    run, experiment = simulate(settings), load(settings)
    result = in_flower(experiment, evaluate_fn=evaluate_fn(experiment))
    assert_same_weights(to_arrays(result.arrays), run.weights(), 1e-6)
    last, central = run.metrics[-1], result.evaluate_metrics_serverapp[3]
    assert dict(central) == pytest.approx({key: last[key] for key in ("test_loss", "test_accuracy")}, 1e-5)
    assert result.train_metrics_clientapp[3]["train_loss"] == pytest.approx(last["train_loss"], 1e-5)
    assert dict(result.evaluate_metrics_clientapp[3]) == pytest.approx(
        {"eval_loss": last["holdout_loss"], "eval_acc": last["holdout_accuracy"]}, 1e-5
    )
    raw = federation.central_data()[0]
    ours, theirs = run.export(tmp_path / "a.onnx"), export(experiment, result, tmp_path / "b.onnx")
    np.testing.assert_allclose(fedort.Predictor(theirs)(raw), fedort.Predictor(ours)(raw), atol=1e-5)


def test_augmentation_is_a_simulation_s(load, simulate, tmp_path):
    (tmp_path / "own.py").write_text("from tests.support.datasets import Jittered as data")
    settings = {"data.augment": ["flip", "noise"], "data.image_size": [2, 3]}
    settings |= {"data.train": "own.py:data", "data.clients": 3}
    assert_same_weights(to_arrays(in_flower(load(settings)).arrays), simulate(settings).weights(), 1e-6)
    with pytest.raises(fedort.InputError, match="flip needs a picture"):
        initial_arrays(load({"data.augment": "flip"}))


def test_the_config_s_mu_and_learning_rate(load, simulate):
    run = simulate({"strategy": {"name": "fedprox", "mu": 0.7}, "local.lr": 0.03})
    result = in_flower(load(), FedProx(proximal_mu=0.7), train_config=ConfigRecord({"lr": 0.03}))
    assert_same_weights(to_arrays(result.arrays), run.weights(), 1e-6)
    stated = in_flower(load({"strategy": {"name": "fedprox", "mu": 0.7}, "local.lr": 0.03}))
    assert_same_weights(to_arrays(stated.arrays), run.weights(), 1e-6)


def test_personal_parameters_stay_in_the_node_s_state(load, simulate, tmp_path):
    settings = {"strategy.personal": ["?2"]}
    result = in_flower(load(settings))
    assert list(result.arrays) == ["w1", "b1"]
    exported = initializers(export(load(settings), result, tmp_path / "out.onnx"))
    assert_same_weights(exported, simulate(settings).weights(), 1e-6)


def test_a_function_gives_the_data_and_the_app_can_be_pickled(load):
    experiment, data = load(FULL | {"data.train": None}), federation.client_data()
    app = client_app(lambda _: experiment, data=lambda node: data[node.node_config["site"]])
    for _ in range(2):  # Flower's simulation engine may send it to its workers
        trained, metrics = ask(app, START, node=context(site="bob"))
        app = cloudpickle.loads(cloudpickle.dumps(app))
    weights, loss = by_hand("bob")
    assert_same_weights(trained, weights, 1e-6)
    assert metrics == pytest.approx({"num-examples": 11, "train_loss": loss})
    loss, accuracy = federation.loss_and_accuracy(START, *data["bob"])
    _, metrics = ask(app, START, node=context(site="bob"), kind="evaluate")
    assert metrics == pytest.approx({"num-examples": 11, "eval_loss": loss, "eval_acc": accuracy})


def test_the_engine_is_chosen_as_elsewhere(load):
    assert_same_weights(ask(client_app(load(FULL), engine="portable"), START)[0], by_hand("ada")[0], 1e-6)
    with pytest.raises(fedort.InputError, match="did you mean portable"):
        NumPyClient(load(), context(), engine="portabel")


def test_mods_wrap_it(load):
    def double_the_rate(message, node, call):
        message.content["config"]["learning-rate"] = 0.2
        return call(message, node)

    trained, _ = ask(client_app(load(FULL), mods=[double_the_rate]), START)
    assert_same_weights(trained, by_hand("ada", lr=0.2)[0], 1e-6)


def test_numpy_clients_under_flower_s_older_server(load, simulate, tmp_path):
    from flwr.common import FitIns, GetParametersIns, parameters_to_ndarrays
    from flwr.server.strategy import FedAvg

    clients = [NumPyClient(load(), context(partition_id=at)).to_client() for at in range(3)]
    parameters = clients[0].get_parameters(GetParametersIns({})).parameters
    for number in 1, 2, 3:  # it sends no round, so the clients count
        results = [(None, client.fit(FitIns(parameters, {"proximal_mu": 0.7}))) for client in clients]
        parameters, _ = FedAvg().aggregate_fit(number, results, [])
    arrays = parameters_to_ndarrays(parameters)
    trained = initializers(export(load(), arrays, tmp_path / "out.onnx"))
    assert_same_weights(trained, simulate({"strategy": {"name": "fedprox", "mu": 0.7}}).weights(), 1e-6)

    loss, accuracy = federation.loss_and_accuracy(trained, *federation.client_data()["bob"])
    client = NumPyClient(load(), context(partition_id=1))
    assert client.evaluate(arrays, {}) == (pytest.approx(loss), 11, {"accuracy": accuracy})
    with pytest.raises(fedort.InputError, match=r"array 0 is \(3\), but w1 is \(6, 8\).* pass it as like"):
        client.fit(arrays[::-1], {})
    with pytest.raises(fedort.InputError, match="expected 4 arrays, and got 3"):
        client.fit(arrays[1:], {})


@pytest.mark.parametrize(
    "overrides",
    [
        {"privacy": {"clip": 1.0, "noise_multiplier": 1.0}},
        {"privacy.secure_aggregation": True},
        {"compression.upload": "int8"},
        {"strategy.name": "fedadam"},
        {"strategy.name": "scaffold"},
        {"strategy.server_lr": 0.5},
        {"round.deadline": 5},
        {"fleet.faulty": "noise"},
        {"stopping.patience": 2},
        {"callbacks": ["watch:norm"]},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_what_does_not_carry_over_is_refused(load, overrides):
    for make in client_app, lambda experiment: NumPyClient(experiment, context()):
        with pytest.raises(fedort.InputError, match=f"^{next(iter(overrides))}.* does not carry over"):
            make(load(overrides))


@pytest.mark.parametrize(
    ("overrides", "node", "config", "message"),
    [
        ({}, {}, {}, "no partition-id"),
        ({}, {"partition_id": 3}, {}, "partition-id is 3, but .* among 3 clients"),
        ({}, {"partition_id": 0, "num_partitions": 2}, {}, "is 0 of 2, but .* among 3 clients"),
        ({}, {"partition_id": -1}, {}, "partition-id must be a whole number"),
        ({"round.clients": 2}, {"partition_id": 0}, {}, "round.clients = 2, of 3 clients"),
        ({"data.train": None}, {"partition_id": 0}, {}, "no data.train"),
        ({}, {"partition_id": 0}, {"lr": "fast"}, "lr must be a number"),
        ({}, {"partition_id": 0}, {"lr": 1, "learning-rate": 2}, "lr and learning-rate disagree"),
        ({}, {"partition_id": 0}, {"lr": 1e30}, "diverged"),
    ],
)
def test_a_node_says_what_is_wrong(load, overrides, node, config, message):
    with pytest.raises(fedort.InputError, match=message):
        ask(client_app(load(overrides)), START, config, context(**node))


def test_nodes_never_standardize_each_by_its_own_data(load):
    experiment = load({"data.standardize": True, "data.train": None})
    app = client_app(experiment, data=lambda _: federation.central_data())
    with pytest.raises(fedort.InputError, match=r"set data\.mean and data\.std"):
        ask(app, START)


def test_a_node_s_data_must_be_a_function(load):
    with pytest.raises(fedort.InputError, match="data takes a function or None"):
        client_app(load(), data="site.csv")
    with pytest.raises(fedort.InputError, match="data takes a function or None"):
        NumPyClient(load(), context(), data="site.csv")


def test_a_run_without_replies_is_not_exported(load, tmp_path):
    with pytest.raises(fedort.InputError, match="holds no arrays"):
        export(load(), Result(), tmp_path / "out.onnx")


def test_a_model_is_prepared_once_until_its_weights_change(load, small_model, tmp_path):
    def write(weights):
        model = onnx.load(federation.write_model(tmp_path / "inline.onnx", weights))
        (tmp_path / "weights.bin").unlink(missing_ok=True)
        onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)

    path = shutil.copy(small_model, tmp_path / "model.onnx")
    experiment = load({"model.path": str(path)})
    for weights in START, {name: 2 * value for name, value in START.items()}:
        write(weights)
        assert_same_weights(to_arrays(initial_arrays(experiment)), weights)
    (cache.find(experiment.model, experiment.seed).folder / "eval_model.onnx").write_bytes(b"")
    model = FlowerModel(experiment, None)
    model.bundle.verify()
    assert cache.find(experiment.model, experiment.seed)


def test_a_node_outlasts_the_cache(load, small_model):
    app = client_app(load(FULL | {"model.path": str(small_model)}))
    ask(app, START, kind="evaluate")  # which loads no training graph
    shutil.rmtree(cache_folder())
    assert_same_weights(ask(app, START)[0], by_hand("ada")[0], 1e-6)


def test_a_bundle_s_copy_goes_with_its_model(load):
    folder = (model := FlowerModel(load(), None)).bundle.verify().folder
    del model
    assert not folder.parent.exists()


def test_numpy_clients_that_are_made_for_each_message_keep_their_state(load, simulate):
    settings = {"strategy.personal": ["?2"], "local.schedule": "cosine"}
    nodes, arrays = [context(partition_id=at) for at in range(3)], [START["w1"], START["b1"]]
    for _ in range(3):
        trained, counts, _ = zip(
            *(NumPyClient(load(settings), n).fit(arrays, {}) for n in nodes), strict=True
        )
        arrays = [np.average(each, 0, counts).astype(np.float32) for each in zip(*trained, strict=True)]
    np.testing.assert_allclose(arrays[0], simulate(settings).weights()["w1"], atol=1e-6)
    with pytest.raises(fedort.InputError, match="needs the Context that Flower gives client_fn, not int"):
        NumPyClient(load(), 0)


def test_nodes_and_server_cannot_take_their_schemas_from_different_data(load):
    own = {"data": lambda _: federation.central_data()}
    with pytest.raises(fedort.InputError, match=r"Leave data\.train out"):
        client_app(load(), **own)
    with pytest.raises(fedort.InputError, match=r"Leave data\.train out"):
        ask(client_app(lambda _: load(), **own), START)


def test_a_loss_that_is_not_finite_stays_out_of_flower_s_mean(load):
    with pytest.raises(fedort.DivergedError, match="NaN or infinite"):
        ask(client_app(load()), START | {"w2": np.full_like(START["w2"], 3e38)}, kind="evaluate")


def test_it_imports_without_flower_s_private_module(cli):
    script = """
import sys, flwr.client, flwr.clientapp, flwr.serverapp.strategy
sys.modules["flwr.supercore.task_identity"] = None
import fedort.flower.cohort
with fedort.flower.cohort.flower_runtime(): pass
"""
    cli.python("-c", script).exits(0)
