"""Devices under Node, against a real server."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fedort
from fedort.store.run import read_checkpoint, read_header
from fedort.wire import federation_pb2 as pb
from tests.support import federation
from tests.support.bundles import MODELS
from tests.support.commands import PATIENCE, eventually
from tests.support.federation import assert_same_weights, untimed

pytestmark = pytest.mark.web
exhaustive = pytest.mark.exhaustive

NAMES = tuple(federation.CLIENT_SIZES)
EVERYONE = {"rounds": 3, "round.clients": 3, "data.clients": 3}
SECURE = {"privacy.secure_aggregation": True}
CLIPPED = {"privacy.clip": 0.1, "privacy.noise_multiplier": 0}
SCORED = {"data.holdout": 0.3, "evaluation.metrics": ["f1", "auc"]}
HEAD = ["w2", "b2"]

IN_CI = {
    "personal, scored and standardized": SCORED
    | {"strategy": {"name": "ditto", "personal": HEAD}, "data.standardize": True, "local.epochs": [1, 3]}
    | {"local.micro_batch_size": 3, "local.optimizer": "adamw", "local.lr": 0.01},
    "sent variables, compressed": {"strategy.name": "scaffold", "compression.download": "fp16"}
    | {"compression.upload": {"kind": "top-k", "fraction": 0.2}},
}
ALIKE = {
    **{name: {"strategy.name": name} for name in ("fedavg", "fedprox", "fedavgm", "fedadam", "scaffold")},
    **{name: {"strategy.name": name} for name in ("median", "feddyn", "ditto", "moon", "fedsam")},
    **{name: {"strategy.name": name} for name in ("pfedme", "mimelite", "qfedavg")},
    "fednova": {"strategy.name": "fednova", "local.momentum": 0.5, "local.clients.bob.epochs": 5},
    "fedrep": {"strategy": {"name": "fedrep", "personal": HEAD}, "data.holdout": 0.3},
    "steps and a schedule": {"local": {"steps": 7, "batch_size": 8, "lr": 0.1, "schedule": "cosine"}},
    "nesterov": {"local.momentum": 0.9, "local.nesterov": True, "local.clip_norm": 0.5},
    "fp16": {"compression.upload": "fp16"},
    "int8": {"compression.upload": "int8"},
    "clipped": CLIPPED,
    "adaptively clipped": CLIPPED | {"privacy.clip": {"kind": "adaptive"}},
    "secure": SECURE | {"strategy.name": "scaffold"},
    "secure, scored and standardized": SECURE | SCORED | {"data.standardize": True},
    "standardized by site": {"data.standardize": "site", "data.holdout": 0.3},
}


def assert_as_simulated(served, simulated):
    assert_same_weights(served.weights(), simulated.weights(), 1e-5)
    for real, modelled in zip(untimed(served.metrics), untimed(simulated.metrics), strict=True):
        del real["bytes_up"], modelled["bytes_up"]  # a secure sum needs only some of the shares
        assert real.keys() == modelled.keys()
        for key in real:
            np.testing.assert_allclose(
                np.array(real[key], float), np.array(modelled[key], float), 0, 1e-5, err_msg=key
            )


@pytest.mark.parametrize(
    "overrides",
    [pytest.param(o, id=name, marks=[exhaustive] * (name in ALIKE)) for name, o in (IN_CI | ALIKE).items()],
)
def test_a_deployment_gives_what_was_simulated(host, node, simulate, overrides):
    """Its weights and metrics, and each device's own model."""
    server, x = host(overrides | EVERYONE), federation.examples(12, seed=9)[0]
    device = {"keepModel": True, "calls": ["run", "predict"], "query": {"x": x}}
    devices = node(server.web_url, **dict.fromkeys(NAMES, device))
    simulated, outcomes = simulate(overrides | EVERYONE, "simulated"), devices.complete()
    assert_as_simulated(server.wait(PATIENCE), simulated)
    if (schema := read_header(simulated.folder).schema).standardize == "site":
        return  # each query is then standardized by other statistics
    strategy = simulated.experiment["strategy"]
    has_own = strategy.get("personal") or strategy["name"] in ("ditto", "pfedme")
    for name, outcome in zip(NAMES, outcomes, strict=True):
        own = simulated.weights(client=name if has_own else None)
        expected = federation.forward(own, (x - np.array(schema.mean or 0)) / np.array(schema.std or 1))[1]
        assert outcome["predict"]["model"]["round"] == outcome["models"][-1]["round"] == 3
        got = [answer["probabilities"] for answer in outcome["predict"]["answers"]]
        np.testing.assert_allclose(got, expected, 0, 1e-3 if "compression.download" in overrides else 1e-5)


def keep_only_ada(folder):
    for name in NAMES[1:]:
        (folder / f"clients/{name}.npz").unlink()


def assert_trains_alike(experiment, node, tmp_path, **device):
    with fedort.Server(experiment, tmp_path / "run", listen="127.0.0.1:0", web="127.0.0.1:0") as server:
        node(server.web_url, ada=device).complete()
        assert_as_simulated(
            server.wait(PATIENCE), fedort.simulate(experiment, tmp_path / "simulated", workers=1)
        )


@exhaustive
@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("bn1d", {"strategy.name": "ditto", "data.holdout": 0.2}),  # statistics follow its own weights
        ("bn1d", {"local.batch_size": 5}),  # 11 examples leave a batch of one
        ("tied_lm_op17", {"local.micro_batch_size": 3}),
        ("mlp_dynamo", {"strategy.name": "mimelite", "local.micro_batch_size": 3}),
    ],
    ids=str,
)
def test_other_models_train_as_simulated(node, tmp_path, case, overrides):
    arrays = {
        name: array[np.arange(11) % len(array)] for name, array in np.load(MODELS / case / "data.npz").items()
    }
    (tmp_path / "clients").mkdir()
    np.savez(tmp_path / "clients/ada.npz", **arrays)
    overrides = {"rounds": 2, "data.train": str(tmp_path / "clients"), "local.lr": 0.01} | overrides
    assert_trains_alike(fedort.Experiment.load(MODELS / case / "experiment.toml", overrides), node, tmp_path)


@exhaustive
def test_dropout_draws_what_a_simulation_draws(experiment_file, node, tmp_path):

    model = onnx.load(federation.write_model(tmp_path / "dropout.onnx"))
    model.graph.node[2].input[0] = "kept"
    model.graph.node.insert(2, helper.make_node("Dropout", ["hidden", "ratio", "mode"], ["kept"]))
    for name, value in ("ratio", np.float32(0.5)), ("mode", True):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value), name))
    onnx.save(model, tmp_path / "dropout.onnx")
    keep_only_ada(tmp_path)
    overrides = {"model.path": "dropout.onnx", "data.clients": 1, "local.micro_batch_size": 5}
    assert_trains_alike(fedort.Experiment.load(experiment_file, overrides), node, tmp_path)


@exhaustive
def test_a_site_s_test_data_is_scored_by_a_user_s_metric_within_a_rate_limit(experiment_file, node, tmp_path):
    keep_only_ada(tmp_path)
    x, y = federation.examples(340, seed=3)
    federation.save(tmp_path / "clients/ada.npz", (x[:40], y[:40] % 2))
    test = federation.save(tmp_path / "tests/ada.npz", (x[40:], y[40:] % 2))
    (tmp_path / "mine.py").write_text(
        "def brier(probabilities, targets):\n    return (probabilities[:, 1] - targets) ** 2\n"
    )
    overrides = {"data.clients": 1, "data.site_test": "tests", "evaluation.metrics": ["mine.py:brier"]}
    overrides |= {"model": {"name": "mlp", "widths": [8]}, "data.test": "", "server.max_calls": 4}
    experiment = fedort.Experiment.load(experiment_file, overrides)
    assert_trains_alike(experiment, node, tmp_path, test=test)
    assert "holdout_brier" in fedort.Run(tmp_path / "run").metrics[-1]


@exhaustive
def test_a_table_s_last_windows_are_held_out(node, tmp_path):
    (table := tmp_path / "clients/ada.csv").parent.mkdir()
    series = np.c_[np.sin(np.arange(60) / 3), np.cos(np.arange(60) / 5)]
    np.savetxt(table, series, "%.4f", ",", header="load,heat", comments="")
    (tmp_path / "experiment.toml").write_text(
        'rounds = 2\n[model]\nname = "mlp"\nwidths = [8]\nloss = "mse"\n'
        '[data]\ntrain = "clients"\nclients = 1\ntarget = "load"\nwindow = 4\nholdout = 0.25\n'
    )
    assert_trains_alike(fedort.Experiment.load(tmp_path / "experiment.toml"), node, tmp_path, data=table)


@exhaustive
def test_features_are_measured_with_the_devices_own_noise(host, node, simulate):
    privacy = {"clip": 0.1, "noise_multiplier": 2, "local_noise": True, "secure_aggregation": True}
    privacy |= {"statistics": {"bounds": [-3, 3], "noise_multiplier": 1e-6}}
    overrides = EVERYONE | {"privacy": privacy, "data.standardize": True, "rounds": 1}
    node((server := host(overrides)).web_url, **{name: {} for name in NAMES}).complete()
    runs = server.wait(PATIENCE), simulate(overrides, "simulated")
    served, simulated = (read_header(run.folder).schema for run in runs)
    np.testing.assert_allclose([served.mean, served.std], [simulated.mean, simulated.std], atol=1e-3)
    assert served.mean != simulated.mean


def test_transfers_resume_and_heartbeats_flow_while_the_thread_is_blocked(
    host, node, proxy, simulate, tmp_path
):
    overrides = {"rounds": 1, "model": {"name": "mlp", "widths": [900, 600]}, "data.clients": 1}  # 2.2 MB
    overrides |= {"data.standardize": False}  # so that the data is first asked for under a lease
    keep_only_ada(tmp_path)
    proxy.target, downloads, uploads, faults = (server := host(overrides)).web_url, [], [], Counter()

    def alter(method, request, answer):
        body = answer()
        if method == "Heartbeat" and proxy.calls[method] >= 5:  # more than the three that may be missed
            (tmp_path / "go on").touch()
        if method == "Download" and (pb.DownloadRequest.FromString(request[5:]).offset or len(body) > 2**21):
            downloads.append(pb.DownloadRequest.FromString(request[5:]).offset)
            if len(downloads) == 1:
                return body[: 3 * 2**19]
            if len(downloads) == 2:
                return body[:100] + bytes([body[100] ^ 1]) + body[101:]
        if method == "UploadOne":
            uploads.append(((chunk := pb.UploadChunk.FromString(request)).offset, bool(chunk.data)))
        faults[method] += 1
        return b"" if (method, faults[method]) in (("UploadOne", 2), ("Report", 1)) else body

    proxy.alter = alter
    node(proxy.url, ada={"blockUntil": str(tmp_path / "go on")}).complete()
    assert_same_weights(server.wait(PATIENCE).weights(), simulate(overrides, "simulated").weights(), 1e-5)
    assert downloads == [0, 2**20, 0]  # broken off, resumed but damaged, and fetched again
    assert uploads == [(0, True), (2**20, True), (0, False), (2**21, True)]


def test_what_a_device_declines_it_names_to_its_user_and_the_server(host, node, proxy):
    proxy.target, abstentions = host().web_url, {}

    def alter(method, request, answer):
        if method == "Describe":
            caller = pb.Caller.FromString(request)
            abstentions[caller.client_id] = caller.abstention
        return answer()

    proxy.alter, own = alter, dict(zip("xy", federation.examples(9, seed=0), strict=True))
    cases = {
        "small": ({"maxBytes": 1000}, "Declined: the model's files would take", pb.ABSTENTION_MODEL),
        "secure": ({"secureOnly": True}, "without secure aggregation", pb.ABSTENTION_PRIVACY),
        "private": ({"maxEpsilon": 3}, "states no differential privacy", pb.ABSTENTION_PRIVACY),
        "unwilling": ({"approve": False}, "has not approved", pb.ABSTENTION_NOT_APPROVED),
        "narrow": (
            {"data": own | {"x": own["x"][:, :5]}},
            "InputError: the data: array x",
            pb.ABSTENTION_DATA,
        ),
    }
    outcomes = node(proxy.url, **{name: {"data": own} | case[0] for name, case in cases.items()}).outcomes()
    for (name, (_, words, abstention)), outcome in zip(cases.items(), outcomes, strict=True):
        assert words in outcome["error"] and abstentions[name] == abstention
    assert not proxy.calls["CheckIn"]


@exhaustive
def test_dp_sgd_is_declined_before_any_task(host, node):
    server = host({"privacy": {"unit": "example", "clip": 1, "noise_multiplier": 1}})
    for outcome in node(server.web_url, ada={}, bob={"calls": ["check"]}).outcomes():
        assert outcome["error"].startswith("Declined") and "DP-SGD" in outcome["error"]


@exhaustive
def test_a_check_says_what_was_read_and_what_will_leave_and_sends_nothing(host, node, proxy, tmp_path):
    x, y = federation.examples(20, seed=0)
    np.savetxt(tmp_path / "north.csv", np.c_[x, y], "%g", ",", header="a,b,c,d,e,f,label", comments="")
    table = {"data.features": [*"abcdef"], "data.target": "label", "data.standardize": True}
    proxy.target = host(SECURE | table | {"round.clients": 3, "data.test": ""}).web_url
    (outcome,) = node(
        proxy.url, ada={"id": None, "data": tmp_path / "north.csv", "calls": ["check"]}
    ).outcomes()
    assert "error" not in outcome, outcome["error"]
    checked = outcome["check"]
    assert (checked["id"], checked["summary"]["examples"], checked["job"]["parameters"]) == ("north", 20, 83)
    assert all(words in " ".join(checked["leaves"]) for words in ("83 numbers", "masked", "each feature"))
    assert set(proxy.calls) <= {"Describe", "Download", "Leave"}


@exhaustive
def test_a_device_stands_by_without_data_and_approves_a_job_once(host, node):
    server = host()
    (outcome,) = node(server.web_url, ada={"dryCalls": 2, "approve": True}).complete()
    assert {"stage": "waiting", "on": "data"} in outcome["events"] and outcome["asked"] == ["fedavg"]
    assert server.wait(PATIENCE).metrics[0]["clients"] == 1


@exhaustive
def test_a_killed_device_repeats_its_noisy_update_and_keeps_its_count(host, node, proxy):
    privacy = {"clip": 0.1, "noise_multiplier": 1.5, "local_noise": True, "max_participations": 1}
    proxy.target, sent, counts = (server := host({"privacy": privacy, "data.clients": 1})).web_url, [], []

    def alter(method, request, answer):
        if method == "CheckIn":
            counts.append(pb.CheckInRequest.FromString(request).participations)
        if method == "UploadOne":
            sent.append(pb.UploadChunk.FromString(request).data)
            if len(sent) == 1:
                first.close()
                raise OSError
        return answer()

    proxy.alter, first = alter, node(proxy.url, ada={})
    eventually(lambda: first.process.returncode is not None, "the first upload")
    before = len(counts)
    (outcome,) = node(proxy.url, ada={}).complete()
    assert (
        len(sent) == 2 and sent[0] == sent[1] and set(counts[:before]) == {0} and set(counts[before:]) == {1}
    )
    assert "training" not in {event["stage"] for event in outcome["events"]}
    assert server.wait(PATIENCE).metrics[0]["clients"] == 1


@exhaustive
def test_devices_keep_to_the_participation_limits(host, node):
    privacy = {"clip": 0.1, "noise_multiplier": 2, "max_participations": 1}
    server = host({"privacy": privacy, "rounds": 3, "data.clients": 3})
    node(server.web_url, **{name: {} for name in NAMES}).complete()
    run = server.wait(PATIENCE)
    assert sorted(read_checkpoint(run.folder, number).cohort for number in (1, 2, 3)) == [(n,) for n in NAMES]


@exhaustive
def test_a_device_that_stays_joins_the_next_run(experiment_file, node, proxy, tmp_path):
    experiment, devices = fedort.Experiment.load(experiment_file, {"rounds": 1, "round.clients": 1}), None
    for number in range(2):
        with fedort.Server(
            experiment, tmp_path / f"run{number}", listen="127.0.0.1:0", web="127.0.0.1:0"
        ) as server:
            proxy.target = server.web_url
            devices = devices or node(proxy.url, ada={"stay": True})
            assert server.wait(PATIENCE).metrics[0]["clients"] == 1
    assert devices.process.poll() is None


@exhaustive
def test_divergence_is_reported_and_ends_the_run(host, node):
    server = host({"local.lr": 1e30})
    (outcome,) = node(server.web_url, ada={}).outcomes()
    assert "the server stopped the run" in outcome["error"]
    assert any("training diverged" in event.get("message", "") for event in outcome["events"])
    with pytest.raises(fedort.FedortError, match="diverged"):
        server.wait(PATIENCE)
