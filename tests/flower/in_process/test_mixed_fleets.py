"""Arrays in PyTorch's names and layouts, against what PyTorch itself made of them."""

from functools import cache
from pathlib import Path

import numpy as np
import onnx
import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import fedort
from fedort.flower import NumPyClient, client_app, export, initial_arrays
from fedort.flower.records import to_arrays, to_record
from tests.flower.nodes import ask, context, federate
from tests.support import federation
from tests.support.bundles import initializers, prepared
from tests.support.federation import assert_same_weights

STORED = Path(__file__).parents[1] / "pytorch"
EXPORTS = ["text_legacy", "text_dynamo", "recurrent_legacy", "recurrent_dynamo", "pictures_legacy"]


class Case:
    def __init__(self, name, folder, change=None, **model):
        stored = np.load(STORED / f"{name.partition('_')[0]}.npz")
        self.before, self.after = (
            {key.removeprefix(stage): stored[key] for key in stored if key.startswith(stage)}
            for stage in ("before/", "after/")
        )
        self.data, self.path = (stored["x"], stored["y"]), STORED / f"{name}.onnx"
        if change:
            change((exported := onnx.load(self.path)).graph)
            onnx.save(exported, path := folder / "changed.onnx")
            self.path = path
        table = {"rounds": 1, "local": {"epochs": 3, "lr": 0.1}}
        bundle = prepared(folder, self.path, **model)
        self.experiment = fedort.Experiment.from_dict(table | {"model": {"path": bundle}})

    def train(self, arrays=None, **options):
        return ask(client_app(self.experiment, data=lambda _: self.data, **options), arrays or self.before)[0]

    def assert_as_in_pytorch(self, trained):
        assert [(k, v.dtype, v.shape) for k, v in trained.items()] == [
            (k, v.dtype, v.shape) for k, v in self.after.items()
        ]
        expected = dict(self.after)
        for name in (name for name in expected if name.endswith("running_var")):
            old = 0.9**3 * self.before[name]  # PyTorch's is unbiased, here over 5 × 3 × 3 values
            expected[name] = old + (expected[name] - old) * 44 / 45
        assert_same_weights(trained, expected, 1e-5)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return cache(
        lambda name, change=None, **model: Case(name, tmp_path_factory.mktemp(name), change, **model)
    )


def forget_the_nodes(graph):
    for at, node in enumerate(graph.node):
        node.name = f"node{at}"


@pytest.mark.parametrize("name", EXPORTS)
def test_a_state_dict_trains_as_in_pytorch(case, name):
    case(name).assert_as_in_pytorch(case(name).train())


@pytest.mark.parametrize("name", EXPORTS)
def test_the_exported_values_take_a_state_dict_s_place_and_go_back(case, name, tmp_path):
    before, experiment = case(name).before, case(name).experiment
    other = {key: value + 1 if value.dtype.kind == "f" else value for key, value in before.items()}
    start = initial_arrays(experiment, like=other)
    assert list(start) == list(before)
    assert_same_weights(to_arrays(start), before)
    again = export(experiment, start, tmp_path / "again.onnx")
    assert_same_weights(initializers(again), initializers(case(name).path))


def test_a_list_in_a_state_dict_s_order(case):
    pictures = case("pictures_legacy")
    client = NumPyClient(pictures.experiment, context(), data=lambda _: pictures.data, like=pictures.before)
    trained, _, _ = client.fit(client.get_parameters({}), {})
    pictures.assert_as_in_pytorch(dict(zip(pictures.after, trained, strict=True)))


@pytest.mark.parametrize("name", ["text_legacy", "pictures_legacy"])
def test_integer_buffers_after_averaging_has_made_floats_of_them(case, name):
    apps = [client_app(case(name).experiment, data=lambda _: case(name).data)] * 3
    arrays = to_arrays(federate(FedAvg(), apps, to_record(case(name).before), rounds=2).arrays)
    buffer, steps = ("places", 0) if "places" in arrays else ("1.num_batches_tracked", 6)
    assert arrays[buffer].dtype == np.float64
    np.testing.assert_allclose(arrays[buffer], case(name).before[buffer] + steps)


def test_an_integer_buffer_on_which_the_clients_disagreed(case):
    text = case("text_legacy")
    assert text.train(text.before | {"calls": np.array(2.5)})["calls"] == 2.5
    widened = {key: value.astype(float) for key, value in text.before.items()}  # as FedAdam leaves them
    assert_same_weights(text.train(widened), text.after, 1e-5)


def test_without_scopes_a_bias_tells_and_what_is_left_is_named(case):
    text = case("text_legacy", forget_the_nodes)
    left = r"found for onnx::MatMul_214 \(6, 6\)\. .* no place for mix\.0\.weight \(6, 6\)\. Pair"
    with pytest.raises(fedort.InputError, match=left):
        text.train()
    text.assert_as_in_pytorch(text.train(names={"mix.0.weight": "onnx::MatMul_214.T"}))


def test_a_folded_batch_norm_is_named(case):
    with pytest.raises(fedort.InputError, match=r"onnx::Conv_16.* 1\.running_var.* in training mode"):
        case("pictures_folded").train()


def test_a_weight_that_the_model_lacks_is_named_or_left_alone(case):
    text, extra = case("text_legacy"), {"aux.bias": np.zeros(6, np.float32)}
    with pytest.raises(fedort.InputError, match=r"no place for aux\.bias \(6\).* optimize=False"):
        text.train(text.before | extra)
    trained = text.train(text.before | extra, names={"aux.*": None})
    assert not trained.pop("aux.bias").any()
    text.assert_as_in_pytorch(trained)


def test_weights_that_are_tied_only_in_the_onnx_model_are_named(case):
    text = case("text_legacy")
    with pytest.raises(fedort.InputError, match=r"no place for out\.weight"):
        text.train(text.before | {"out.weight": text.after["out.weight"]})


def test_frozen_weights_pass_through_unless_someone_trains_them(case):
    text = case("text_legacy", freeze=("onnx::MatMul_214", "place.*"))
    trained = text.train()
    unchanged = [key for key in trained if np.array_equal(trained[key], text.before[key])]
    assert unchanged == ["places", "std", "place.weight", "mix.0.weight"]
    with pytest.raises(
        fedort.InputError, match=r"^place\.weight, mix\.0\.weight: the ONNX model does not train"
    ):
        text.train(text.after)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ({"mix.0.wieght": "std"}, "did you mean mix.0.weight"),
        ({"mix.0.weight": "absent.T"}, "no initializer absent;"),
        ({"out.weight": "embed.weight.T"}, r"out\.weight is \(7, 6\), but embed\.weight\.T is \(6, 7\)"),
    ],
)
def test_bad_names_are_refused(case, names, message):
    with pytest.raises(fedort.InputError, match=message):
        case("text_legacy").train(names=names)


def test_a_fleet_with_a_client_that_keeps_its_matrices_the_other_way_round(experiment_file):
    other, data = ClientApp(), federation.client_data()

    def turned(weights):
        return {name: value.T for name, value in weights.items()}

    @other.train()
    def train(message, _):
        weights = turned(to_arrays(message.content["arrays"]))
        for _ in range(2):
            slopes = federation.gradients(weights, *data["cyd"])
            weights = {name: weights[name] - 0.1 * slopes[name] for name in weights}
        metrics = MetricRecord({"num-examples": 60, "train_loss": 0.0})
        return Message(
            RecordDict({"arrays": to_record(turned(weights)), "metrics": metrics}), reply_to=message
        )

    ours = client_app(fedort.Experiment.load(experiment_file, {"local.batch_size": 64}))
    start = to_record(turned(federation.initial_weights()))
    result = federate(FedAvg(fraction_evaluate=0), [ours, ours, other], start)
    expected, _ = federation.numpy_fedavg(data, [list(data)] * 3)[-1]
    assert_same_weights(turned(to_arrays(result.arrays)), expected, 1e-6)
