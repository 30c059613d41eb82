"""Both engines, on each device, against the same references; and federations that mix them."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import fedort
from fedort.engine.compute import Compute
from fedort.engine.graph_files import read_graph
from fedort.engine.in_place import make_in_place
from fedort.preparation.gradients import convolution
from fedort.preparation.passes.pooled_conv import pooled_conv
from fedort.store.bundle import Bundle
from tests.support import federation, graphs
from tests.support.bundles import BATCH, MODELS, cross_entropy, index_of, prepared, randn, write_model
from tests.support.cases import assert_as_expected, bundle_of, train_case
from tests.support.commands import PATIENCE
from tests.support.federation import assert_same_weights

# Convolutions, statistics, a Scan, attention, and two losses.
VARIED = [
    MODELS / name
    for name in ("resnet_op17", "unet_convt_op17", "lstm_op17", "transformer_op20", "two_heads_op17")
]
RULES = {
    "fedavg": {},
    "fedprox": {"strategy": {"name": "fedprox", "mu": 0.5}, "local.optimizer": "adamw", "local.lr": 0.01},
    "scaffold": {"strategy.name": "scaffold", "local.momentum": 0.5, "local.weight_decay": 0.1},
}


@pytest.mark.parametrize("case", VARIED, ids=lambda path: path.name)
def test_a_model_trains_as_in_its_own_framework(case, compute, tmp_path):
    assert_as_expected(case, train_case(case, bundle_of(case), tmp_path / "trained.onnx", **compute))


def test_a_simulation_is_fedavg_and_records_what_it_ran_on(simulate, compute, cli):
    run = simulate({"local.batch_size": 100}, workers=2, **compute)
    weights, _ = federation.numpy_fedavg(federation.client_data(), [federation.CLIENT_SIZES] * 3)[-1]
    assert_same_weights(run.weights(), weights, 1e-5)
    words = " ".join(cli("inspect", run.folder).exits(0).stdout.split())
    assert f"engine {compute['engine']} device {compute['device']}" in words


@pytest.mark.parametrize("rule", RULES)
def test_a_mixed_federation_ends_where_its_simulation_does(serve, simulate, compute, rule, tmp_path):
    settings = RULES[rule] | {"rounds": 3, "round.clients": 3, "data.clients": 3}
    server = serve(settings)
    with fedort.Client(server.address, tmp_path / "clients/ada.npz", engine="portable"):
        with fedort.Client(server.address, tmp_path / "clients/bob.npz"):
            assert fedort.Client(server.address, tmp_path / "clients/cyd.npz", **compute).run()
        run = server.wait(PATIENCE)
    assert_same_weights(run.weights(), simulate(settings, "simulated").weights(), 1e-5)


def test_a_device_downloads_only_the_portable_graph_and_derives_its_own(serve, engine, tmp_path):
    fedort.Client(
        serve().address, tmp_path / "clients/ada.npz", engine=engine, state_dir=tmp_path / "s"
    ).run()
    fetched = {path.name for path in (tmp_path / "s/cached-bundle").iterdir()}
    assert fetched == {"bundle.json", "portable_model.onnx", "eval_model.onnx", "constants.bin"}


def test_one_of_ort_s_own_operators_may_come_before_the_weights(engine, tmp_path):
    text = "(float[n, 4] x) => (float[n, 3] y) { g = com.microsoft.FastGelu(x) y = MatMul(g, w) }"
    model = write_model(tmp_path, text, {"w": randn(4, 3)}, domains=', "com.microsoft" : 1')
    x = BATCH[0]
    gelu = 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    loss = fedort.Trainer(prepared(tmp_path, model), engine=engine).step(BATCH)
    assert loss == pytest.approx(cross_entropy(gelu @ randn(4, 3), BATCH[1]), rel=1e-4)


def test_a_bundle_from_release_1_that_lacks_a_portable_graph_says_so():
    stored = Bundle.open(Path(__file__).parents[1] / "formats/1/bundle")
    bundle = Bundle(stored.folder, replace(stored.index, not_portable="node a is not standard"))
    with pytest.raises(fedort.InputError, match=r"node a is not standard\. Prepare it again"):
        bundle.check_engine("portable")


def operators(model):
    return {(node.domain, node.op_type) for node in model.graph.node}


def test_the_cpu_s_rewrites_are_in_a_form_that_only_the_cpu_loads(tmp_path):
    bundle = Bundle.open(prepared(tmp_path, name="lenet"))
    for name in ("portable_model.onnx", "eval_model.onnx"):
        assert ("", "Conv") in operators(read_graph(bundle, name, Compute(device="cuda")))
        assert ("", "Conv") not in operators(read_graph(bundle, name, Compute(device="cpu")))


def test_a_wrong_rewrite_for_the_cpu_is_left_out(tmp_path, monkeypatch):
    right = pooled_conv.change
    wrong = dataclasses.replace(pooled_conv, change=lambda node: (y := right(node)) and y * 1.01)
    monkeypatch.setattr("fedort.preparation.forms.FOR_BOTH", [wrong])
    index = index_of(prepared(tmp_path, name="lenet"))
    assert pooled_conv.summary not in index.rewrites and not [name for name in index.files if "cpu" in name]


@pytest.mark.training
def test_a_wrong_in_place_graph_is_refused(tmp_path, monkeypatch):
    right = convolution._marked
    monkeypatch.setattr(
        convolution, "_marked", lambda y, at, xs, keys: right(y, at, xs, keys | {"pads": [0, 1]})
    )
    model = graphs.parse("y = Conv<pads=[1, 0]>(x, w)", {"x": (graphs.N, 2, 5)}, {"w": (3, 2, 2)})
    with pytest.raises(fedort.InputError, match="training engine, the gradient of w comes out differently"):
        graphs.prepare(model, tmp_path)


def test_the_training_engine_gets_ort_s_kernel_for_a_convolution_s_gradient():
    bundle = Bundle.open(bundle_of(MODELS / "resnet_op17"))
    model = onnx.load(bundle.folder / "portable_model.onnx")
    convolutions = sum(node.op_type == "Conv" for node in model.graph.node)
    make_in_place(model, bundle.manifest)
    assert sum(node.op_type == "ConvGrad" for node in model.graph.node) == convolutions


def test_a_gpu_that_cannot_be_had_is_an_error_and_auto_does_without(experiment_file, cli, tmp_path):
    hidden, data = {"environment": {"CUDA_VISIBLE_DEVICES": ""}}, tmp_path / "clients/ada.npz"
    simulate = ["simulate", experiment_file, "-o", tmp_path / "run", "--workers", 1, "--device"]
    cli(*simulate, "gpu", **hidden).fails("--device gpu: ", "NVIDIA")
    cli.client("127.0.0.1:0", data, "--device", "cuda:1", **hidden).fails("--device cuda:1: ", "NVIDIA")
    assert not (tmp_path / "run").exists()
    cli(*simulate, "auto", **hidden).exits(0)


@pytest.mark.parametrize(
    "choice", [{"engine": "portabel"}, {"device": "cuda:-1"}, {"device": "cpu:0"}, {"device": "webgpu:"}]
)
def test_an_unknown_engine_or_device_is_named(small_bundle, choice):
    ((key, value),) = choice.items()
    with pytest.raises(fedort.InputError, match=f"unknown {key} '{value}'"):
        fedort.Trainer(small_bundle, **choice)
