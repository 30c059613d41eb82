"""Running a cell again, loading a round into a module, serving one, and the errors on the way."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import fedort
from tests.support import federation
from tests.support.federation import assert_same_weights, snapshot
from tests.support.manual import EXAMPLES

X = federation.central_data()[0][:4]


def make(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 3))


def state(net):
    return {
        name: value.numpy().copy() for name, value in net.state_dict().items() if value.is_floating_point()
    }


@pytest.fixture
def cell(tmp_path):
    def run(net, rounds=2, output="run", example_input=X, data=None, **tables):
        given = {"model": net, "example_input": example_input, "data": data or federation.client_data()}
        return fedort.simulate({"rounds": rounds, **tables}, tmp_path / output, workers=1, **given)

    return run


def test_the_same_cell_again_resumes(cell):
    cell(straight := make(), rounds=4, output="straight")
    run = cell(net := make())
    trained, files = state(net), snapshot(run.folder)
    assert_same_weights(trained, run.weights())

    cell(net.eval(), example_input=X[:1])
    assert snapshot(run.folder) == files
    assert_same_weights(state(net), trained)
    assert not net.training

    run.load_into(net, 1)
    assert_same_weights(state(net), run.weights(1))
    cell(net, rounds=3)
    cell(after_a_restart := make(), rounds=4)
    assert_same_weights(state(after_a_restart), state(straight))


def test_another_module_is_refused_and_left_alone(cell):
    run = cell(trained := make())
    tuned, frozen = copy.deepcopy(trained), copy.deepcopy(trained)
    tuned[4].bias.data[0] += 1e-6
    frozen[0].requires_grad_(False)
    for other, cause in (
        (frozen, "has other layers, layers' modes, requires_grad"),
        (nn.Sequential(*trained, nn.Tanh()), "has other layers"),
        (tuned, "holds neither"),
        (fresh := make(seed=1), r"holds neither .*Run\(.*\).load_into\(module\)"),
    ):
        before = state(other)
        with pytest.raises(fedort.InputError, match=f"cannot resume: Sequential {cause}"):
            cell(other, rounds=3)
        assert_same_weights(state(other), before)
    fedort.Run(run.folder).load_into(fresh)
    assert len(cell(fresh, rounds=3).metrics) == 3


def test_a_client_s_personal_weights(cell, caplog):
    personal = {"strategy": {"personal": ["4.*"]}}
    run = cell(net := make(), **personal)
    assert "run.load_into(module, client=ID)" in caplog.text
    assert torch.equal(net[4].weight, make()[4].weight)
    run.load_into(net, client="bob")
    assert_same_weights(state(net), run.weights(client="bob"))
    assert not torch.equal(net[4].weight, make()[4].weight)
    assert len(cell(net, rounds=3, **personal).metrics) == 3


def test_datasets_and_wrapped_modules_give_the_same_run(cell):
    cell(plain := make(), output="arrays")
    datasets = {
        name: Subset(TensorDataset(*map(torch.from_numpy, pair)), range(len(pair[1])))
        for name, pair in federation.client_data().items()
    }
    cell(nn.DataParallel(net := make()), data=datasets)
    assert_same_weights(state(net), state(plain))


def test_a_server_takes_a_module(cell, tmp_path):
    cell(simulated := make(), output="simulated")
    net, test = make(), federation.central_data()
    experiment = {"rounds": 2, "data": {"clients": 3}}
    server = fedort.Server(
        experiment, tmp_path / "run", listen="127.0.0.1:0", model=net, example_input=X, test=test
    )
    with server, ThreadPoolExecutor() as pool:
        clients = [
            fedort.Client(server.address, data, id=id) for id, data in federation.client_data().items()
        ]
        list(pool.map(fedort.Client.run, clients))
        run = server.wait()
    assert_same_weights(state(net), state(simulated), 1e-6)
    right = net.eval()(torch.from_numpy(test[0])).argmax(1).numpy() == test[1]
    assert run.metrics[-1]["test_accuracy"] == pytest.approx(right.mean())


def test_a_module_that_does_not_fit_is_not_touched(cell):
    run, wider = cell(make()), make()
    wider[4] = nn.Linear(8, 5)
    for other, message in (
        (wider, r"4.weight has shape \(5, 8\), and the trained one \(3, 8\)"),
        (make()[:2], "has no 4.weight, 4.bias"),
    ):
        before = state(other)
        with pytest.raises(fedort.InputError, match=message):
            run.load_into(other)
        assert_same_weights(state(other), before)
    with pytest.raises(TypeError, match="module takes an object with"):
        run.load_into(wider.state_dict())


class Unexportable(nn.Linear):
    def forward(self, x):
        return super().forward(x).lgamma()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"example_input": None}, "pass example_input"),
        (
            {"example_input": X[:, :5]},
            r"Sequential: it fails on example_input \(input: float32 of shape \(4, 5\)",
        ),
        ({"example_input": X[0]}, "with the batch as the first axis"),
        ({"example_input": (X, np.arange(4))}, "without the labels"),
        ({"example_input": X[:0]}, "one example or more"),
        ({"example_input": X.tolist()}, "must be a tensor or an array of numbers, not list"),
        ({"net": nn.Sequential}, "model takes a ModelProto, .* not type"),
        ({"net": nn.LazyLinear(3)}, "weight is lazy"),
        ({"net": nn.Sequential(nn.BatchNorm1d(6, momentum=None))}, "0 has momentum=None"),
        ({"net": Unexportable(6, 3)}, "Unexportable: PyTorch cannot export it.*lgamma"),
        ({"net": nn.Linear(6, 3).requires_grad_(False)}, "^Linear: nothing is left to train"),
        ({"model": {"head": 5}}, "replace the module's last layer"),
        ({"data": [DataLoader(TensorDataset(torch.zeros(4, 6)))]}, r"data\[0\] is a DataLoader.*\.dataset"),
    ],
)
def test_bad_input_is_explained(wrong, message, cell, tmp_path):
    with pytest.raises(fedort.InputError, match=message):
        cell(**{"net": make()} | wrong)
    assert not (tmp_path / "run").exists()


def test_the_manual_s_page(demo_folder, tmp_path, cli):
    blocks = [e.text for e in EXAMPLES if (e.page, e.language) == ("notebooks.md", "python")]
    script = "\n".join([*blocks, "assert fedort.Run('digits').metrics[-1]['test_accuracy'] > 0.8"])
    cli.python("-c", script, cwd=shutil.copytree(demo_folder, tmp_path / "demo")).exits(0)


def test_without_a_module_pytorch_is_not_imported(experiment_file, small_model, tmp_path, cli):
    script = f"""
import sys, fedort, onnx
run = fedort.simulate({str(experiment_file)!r}, "run", model=onnx.load({str(small_model)!r}), workers=1)
fedort.Trainer(run).predict([[0.0] * 6])
assert "torch" not in sys.modules
"""
    cli.python("-c", script, cwd=tmp_path).exits(0)
