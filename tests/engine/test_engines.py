"""Both engines, on each device, against the same references; and federations that mix them."""

import numpy as np
import onnx
import pytest

import fedort
from fedort.engine import cuda_graphs
from fedort.engine.runtime import cpu_session, open_session, session_options
from fedort.preparation import portable_graph
from fedort.store.bundle import Bundle
from tests.support import federation, graphs
from tests.support.bundles import MODELS, randn, write_model
from tests.support.cases import assert_as_expected, bundle_of, train_case
from tests.support.commands import PATIENCE
from tests.support.federation import assert_same_weights, snapshot
from tests.support.prepared import SOURCES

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
    assert_as_expected(
        case, train_case(case, bundle_of(case, tmp_path), tmp_path / "trained.onnx", **compute)
    )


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


def test_a_device_downloads_only_the_graphs_of_its_engine(serve, engine, tmp_path):
    fedort.Client(
        serve().address, tmp_path / "clients/ada.npz", engine=engine, state_dir=tmp_path / "s"
    ).run()
    own = {"training": {"training_model.onnx", "checkpoint"}, "portable": {"portable_model.onnx"}}[engine]
    fetched = {path.name for path in (tmp_path / "s/cached-bundle").iterdir()}
    assert fetched == own | {"bundle.json", "eval_model.onnx", "constants.bin"}


def test_a_model_that_cannot_be_lowered_keeps_the_training_engine(serve, experiment_file, cli, tmp_path):
    text = "(float[n, 6] x) => (float[n, 3] y) { [soft] g = com.microsoft.FastGelu(x) y = MatMul(g, w) }"
    model = write_model(tmp_path, text, {"w": randn(6, 3)}, domains=', "com.microsoft" : 1')
    bundle = fedort.prepare(model, fedort.prepare(write_model(tmp_path), tmp_path / "reused"))
    assert not (bundle / "portable_model.onnx").exists()
    cause = "node soft (com.microsoft.FastGelu): it is not a standard ONNX operator"
    assert cause in cli("inspect", bundle).exits(0).stdout

    choice = ["--set", f"model.path={bundle}", "--engine", "portable"]
    cli("simulate", experiment_file, "-o", tmp_path / "refused", *choice).fails(cause)
    cli("server", experiment_file, "-o", tmp_path / "refused", "--listen", "127.0.0.1:0", *choice,
        "--set", "round.clients=1").fails(cause)  # fmt: skip
    assert not (tmp_path / "refused").exists()
    server, data = serve({"model.path": bundle}), tmp_path / "clients/ada.npz"
    cli.client(server.address, data, "--engine", "portable").fails(cause)
    assert fedort.Client(server.address, data).run()


def test_the_self_check_withholds_a_wrong_lowering(tmp_path, monkeypatch):
    right = portable_graph.standard_conv_grad
    monkeypatch.setattr(portable_graph, "standard_conv_grad", lambda n: [None, right(n)[1] * 1.01])
    model = graphs.parse("y = Conv(x, w)", {"x": (graphs.N, 2, 5)}, {"w": (3, 2, 2)})
    bundle = graphs.prepare(model, tmp_path)
    with pytest.raises(fedort.InputError, match="the gradient of w comes out differently"):
        fedort.Trainer(bundle.folder, engine="portable")


@pytest.mark.parametrize("case", VARIED, ids=lambda path: path.name)
def test_the_edits_for_cuda_change_no_result(case, engine, tmp_path):
    bundle = Bundle.open(bundle_of(case, tmp_path))
    model = onnx.load(path := bundle.folder / f"{engine}_model.onnx", load_external_data=False)
    cuda_graphs.use_oldest_opset(model)
    assert [entry.version for entry in model.opset_import if not entry.domain] in ([18], [20])  # 20 has Gelu
    if engine == "training":
        cuda_graphs.shield(model.graph, [p.name for p in bundle.manifest.parameters])
    path.write_bytes(model.SerializeToString())
    (bundle.folder / "bundle.json").unlink()
    Bundle.seal(bundle.folder, bundle.index)
    assert_as_expected(case, train_case(case, bundle.folder, tmp_path / "trained.onnx", engine=engine))


def test_the_optimizer_leaves_a_shield_in_place(tmp_path):
    model = graphs.parse("t = Transpose(w) y = MatMul(x, t)", {"x": (2, 3), "w": (4, 3)})
    cuda_graphs.shield(model.graph, ["w"])
    options = session_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    open_session(model.SerializeToString(), options, None)
    readers = [
        node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node if "w" in node.input
    ]
    assert readers == ["Sum"]


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Pad(x, [0, 0, 1, 0, 0, 1])", 18),
        ('y = Pad<mode="wrap">(x, [0, 0, 1, 0, 0, 1])', 19),
        ("y = AveragePool<kernel_shape=[2], dilations=[2]>(x)", 19),
        ("y = Gelu(x)", 20),
    ],
)
def test_an_opset_is_lowered_only_as_far_as_it_means_the_same(body, opset):
    model, feeds = graphs.parse(body, {"x": (1, 2, 5)}), {"x": randn(1, 2, 5)}
    expected = cpu_session(model.SerializeToString(), 1).run(None, feeds)
    cuda_graphs.use_oldest_opset(model)
    assert model.opset_import[0].version == opset
    np.testing.assert_array_equal(cpu_session(model.SerializeToString(), 1).run(None, feeds), expected)


def test_a_gpu_that_cannot_be_had_is_an_error_and_auto_does_without(experiment_file, cli, tmp_path):
    hidden, data = {"environment": {"CUDA_VISIBLE_DEVICES": ""}}, tmp_path / "clients/ada.npz"
    simulate = ["simulate", experiment_file, "-o", tmp_path / "run", "--workers", 1, "--device"]
    cli(*simulate, "gpu", **hidden).fails("--device gpu: ", "NVIDIA")
    cli.client("127.0.0.1:0", data, "--device", "cuda:1", **hidden).fails("--device cuda:1: ", "NVIDIA")
    assert not (tmp_path / "run").exists()
    cli(*simulate, "auto", **hidden).exits(0)


@pytest.mark.parametrize("choice", [{"engine": "portabel"}, {"device": "cuda:-1"}, {"device": "cpu:0"}])
def test_an_unknown_engine_or_device_is_named(small_bundle, choice):
    ((key, value),) = choice.items()
    with pytest.raises(fedort.InputError, match=f"unknown {key} '{value}'"):
        fedort.Trainer(small_bundle, **choice)


@pytest.mark.parametrize("committed", SOURCES, ids=lambda path: path.name)
def test_the_committed_bundles_are_current(committed, tmp_path):
    fresh = fedort.prepare(SOURCES[committed](tmp_path), tmp_path / "fresh")
    assert snapshot(fresh) == snapshot(committed), "run: make bundles"
