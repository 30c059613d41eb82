"""A client inside a program."""

import shutil
import threading
from contextlib import ExitStack

import numpy as np
import onnx
import pytest
from msgspec.structs import replace

import fedort
from benchmarks.deployment.proxy import Proxy
from fedort.core.manifest import Manifest, Parameter
from fedort.store.bundle import EVAL_GRAPH, INDEX, PORTABLE_GRAPH, TEMPLATE, Bundle
from tests.support import federation
from tests.support.commands import PATIENCE, eventually
from tests.support.devices import assert_only_counts, counts_at_the_end, leased
from tests.support.federation import ENDLESS, assert_same_weights

DATA = federation.client_data()["ada"]


def test_a_function_gives_fresh_data_for_each_round(serve):
    batches, heard = {number: federation.examples(10 * number, number) for number in (1, 2, 3)}, []
    supply = iter(batches.values())
    server = serve({"rounds": 3, "local.batch_size": 99})
    assert fedort.Client(server.address, lambda: next(supply), id="ada", on_progress=heard.append).run()
    assert_same_weights(
        server.wait().weights(), federation.numpy_fedavg(batches, [[1], [2], [3]])[-1][0], 1e-6
    )
    last = [(a.stage, a.done, a.total) for a in heard if a.round == 3]
    transfers = [("downloading", 332, 332), ("uploading", 332, 332)]
    assert last == [transfers[0], ("training", 1, 2), ("training", 2, 2), transfers[1], ("reported", 2, 2)]


def test_a_device_that_is_no_longer_eligible_gives_up_its_seat(serve, caplog):
    caplog.set_level("INFO", "fedort")
    server, training = serve({"local.steps": ENDLESS}), threading.Event()
    hooks = {
        "eligible": lambda: not training.is_set(),
        "on_progress": lambda a: a.stage == "training" and training.set(),
    }
    with fedort.Client(server.address, DATA, id="ada", **hooks) as client:
        eventually(lambda: "client ada left" in caplog.text, "the client to stand by")
        assert_only_counts(server, leased(server, "other"))
    assert client.wait(0) is False


def test_a_device_joins_once_it_is_eligible_and_has_data(serve):
    answers, supply = iter([False]), iter([None, None, DATA])
    server = serve()
    assert fedort.Client(
        server.address, lambda: next(supply), id="ada", eligible=lambda: next(answers, True)
    ).run()
    assert counts_at_the_end(server).refusals["lost"] == 1


@pytest.mark.parametrize("doing", ["training", "waiting for others", "waiting for the server"])
def test_stop_is_clean_whatever_the_client_is_doing(serve, caplog, doing):
    caplog.set_level("INFO", "fedort")
    server, heard = serve({"local.steps": ENDLESS, "round.clients": 1 if doing == "training" else 2}), []
    if doing == "waiting for the server":
        server.stop()
    with fedort.Client(server.address, DATA, id="ada", on_progress=heard.append) as client:
        begun = {"training": lambda: len(heard) > 5, "waiting for others": lambda: "joined" in caplog.text}
        eventually(begun.get(doing, lambda: doing in caplog.text), doing)
    assert client.wait(0) is False
    assert ("client ada left" in caplog.text) == (doing != "waiting for the server")


def test_a_straggler_stops_work_that_cannot_count(serve, caplog):
    caplog.set_level("INFO", "fedort")
    server = serve({"local.steps": ENDLESS, "round.over_select": 2})
    with fedort.Client(server.address, DATA, id="ada") as client:
        eventually(lambda: "joined" in caplog.text, "the straggler")
        assert_only_counts(server, leased(server, "quick"))
        assert client.wait(PATIENCE) is True


def test_the_newest_model_predicts_with_personal_parameters_and_no_server(serve, simulate, tmp_path):
    overrides = {"rounds": 2, "strategy.personal": ["b2"], "data.train": "one"}
    path = federation.save(tmp_path / "one/ada.npz", DATA)
    server = serve(overrides)
    client = fedort.Client(server.address, path, model=tmp_path / "newest.onnx")
    with pytest.raises(fedort.FedortError, match="no model has come"):
        client.predictor()
    client.run()
    server.wait(PATIENCE)
    own = simulate(overrides, "simulated").export(tmp_path / "own.onnx", client="ada")
    restarted = fedort.Client(server.address, path, model=tmp_path / "newest.onnx")
    np.testing.assert_array_equal(restarted.predictor()(DATA[0]), fedort.Predictor(own, threads=1)(DATA[0]))


def test_transfers_go_on_through_a_proxy_that_outlasts_none_of_them(serve, simulate, tmp_path):
    overrides = {"rounds": 2, "model.name": "mlp", "model.input_shape": [6], "data.train": "one"}
    path = federation.save(tmp_path / "one/ada.npz", DATA)
    server = serve(overrides)
    with Proxy(server.address, lifetime=90_000, delay=0.001, stall=0.3) as proxy:
        assert fedort.Client(proxy.address, path).run()
    served = server.wait(PATIENCE)
    assert served.metrics[0]["bytes_up"] > 1.5 * 90_000 and proxy.counts["stalls"]
    assert_same_weights(served.weights(), simulate(overrides, "simulated").weights())


def test_long_training_behind_a_proxy_that_cuts_idle_connections(serve, monkeypatch):
    monkeypatch.setattr("fedort.server.service.HEARTBEAT_SECONDS", 1)
    server, cuts = serve(), []
    with Proxy(server.address, idle=0.3) as proxy:

        def dawdle(activity):
            if (activity.stage, activity.done) == ("training", 1):
                cuts.append(before := proxy.counts["idle cuts"])
                eventually(lambda: proxy.counts["idle cuts"] >= before + 2, "two cuts")

        assert fedort.Client(proxy.address, DATA, id="ada", on_progress=dawdle).run()
    assert len(cuts) == len(server.wait(PATIENCE).metrics) == 1


def outside(location):
    tensor = onnx.TensorProto(name="stolen", data_type=1, dims=[1], data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="constants.bin")
    tensor.external_data.add(key="location", value=location)
    return tensor


def in_a_branch(node):
    branch = onnx.helper.make_graph([node], "branch", [], [])
    return onnx.helper.make_node("If", ["c"], ["r"], then_branch=branch, else_branch=branch)


TAMPERING = {
    "initializer": (
        PORTABLE_GRAPH,
        lambda graph: graph.initializer.append(outside("../../lock")),
        "outside the bundle",
    ),
    "nested": (
        EVAL_GRAPH,
        lambda g: g.node.append(
            in_a_branch(onnx.helper.make_node("Constant", [], ["k"], value=outside("/absent")))
        ),
        "outside the bundle",
    ),
    "template": (TEMPLATE, lambda graph: graph.initializer.append(outside("../lock")), "outside the bundle"),
    "operator": (
        PORTABLE_GRAPH,
        lambda graph: graph.node.add(op_type="PythonOp", domain="com.microsoft"),
        "PythonOp",
    ),
}


@pytest.mark.parametrize("kind", [*TAMPERING, "manifest", "size"])
def test_a_device_refuses_a_bundle_that_it_cannot_trust(serve, small_bundle, tmp_path, kind):
    bundle = Bundle.open(shutil.copytree(small_bundle, tmp_path / "tampered"))
    index, message = bundle.index, "--max-bytes is 1,000"
    if kind in TAMPERING:
        name, tamper, message = TAMPERING[kind]
        tamper((model := onnx.load(bundle.folder / name, load_external_data=False)).graph)
        (bundle.folder / name).write_bytes(model.SerializeToString())
    elif kind == "manifest":
        index, message = (
            replace(index, manifest=Manifest((Parameter("w1", (83,), -4, "weight"),))),
            "inconsistent",
        )
    (bundle.folder / INDEX).unlink()
    server = serve({"model.path": Bundle.seal(bundle.folder, index).folder, "data.test": ""})
    options = {"model": tmp_path / "newest.onnx"} | ({"max_bytes": 1000} if kind == "size" else {})
    with pytest.raises(fedort.FedortError, match=message):
        fedort.Client(server.address, DATA, id="ada", **options).run()


def test_a_client_that_diverges_stays_for_the_rest_of_the_run(serve):
    server = serve({"round.clients": 3, "round.min_clients": 2, "rounds": 2})
    data = {"ada": DATA, "bob": DATA, "wild": (DATA[0] * 1e22, DATA[1])}
    with ExitStack() as stack:
        clients = [stack.enter_context(fedort.Client(server.address, data[name], id=name)) for name in data]
        assert [client.wait(PATIENCE) for client in clients] == [True] * 3
    assert [line["clients"] for line in server.wait(PATIENCE).metrics] == [2, 2]


def test_a_busy_client_hears_of_the_end_though_the_server_is_gone(serve):
    server, busy = serve({"round.over_select": 2}), threading.Event()

    def slow():
        busy.set()
        server.wait(PATIENCE)
        return DATA

    with fedort.Client(server.address, slow, id="slow") as client:
        assert busy.wait(PATIENCE)
        assert_only_counts(server, leased(server, "quick"))
        assert client.wait(PATIENCE) is True


def test_a_hook_s_error_and_an_early_stop_reach_the_program(serve):
    client = fedort.Client(
        serve().address, DATA, id="ada", on_progress=lambda a: 1 / (a.stage != "uploading")
    )
    client.stop()
    assert client.run() is False
    with pytest.raises(ZeroDivisionError):
        client.run()
