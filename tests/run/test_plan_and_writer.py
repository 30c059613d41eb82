"""Resuming: what is picked up, and what is refused."""

import json
import re
import shutil

import numpy as np
import pytest

import fedort
from fedort.engine import wheels
from tests.support import federation
from tests.support.damage import editing
from tests.support.federation import assert_same_weights, snapshot, untimed


@pytest.fixture
def folder(finished_run, tmp_path):
    """Three rounds that were run elsewhere, from other copies of the same data."""
    return shutil.copytree(finished_run.folder, tmp_path / "run")


def test_more_rounds_extend_a_run(folder, simulate, finished_run):
    heard = []
    extended, straight = simulate({"rounds": 5}, on_round=heard.append), simulate({"rounds": 5}, "straight")
    assert extended.metrics == finished_run.metrics + heard
    assert untimed(extended.metrics) == untimed(straight.metrics)
    assert_same_weights(extended.weights(), straight.weights())
    assert extended.experiment["rounds"] == 5


def test_a_complete_run_is_left_as_it_is(folder, simulate, finished_run):
    assert simulate().metrics == finished_run.metrics
    assert snapshot(folder / "rounds") == snapshot(finished_run.folder / "rounds")


@pytest.mark.parametrize("kept_bytes", [0, 25, -1], ids=["no line", "torn line", "no newline"])
def test_a_round_committed_before_a_crash_is_recorded(folder, simulate, finished_run, kept_bytes):
    *whole, last = (folder / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (folder / "metrics.jsonl").write_bytes(b"".join(whole) + last[:kept_bytes])
    (folder / "rounds" / "000004.safetensors.partial").write_bytes(b"half")
    assert fedort.Run(folder).kept_rounds == [1, 2]
    assert untimed(simulate().metrics) == untimed(finished_run.metrics)
    assert snapshot(folder / "rounds") == snapshot(finished_run.folder / "rounds")


def test_held_out_evaluation_is_repeated_after_a_crash(simulate):
    run = simulate({"data.holdout": 0.25})
    before, path = run.metrics, run.folder / "metrics.jsonl"
    path.write_bytes(path.read_bytes()[:-10])
    assert "holdout_loss" in before[-1]
    assert untimed(simulate({"data.holdout": 0.25}).metrics) == untimed(before)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rounds": 2}, "rounds is 2, and the run already has 3"),
        ({"seed": 8}, "seed was 7 and is now 8"),
        ({"local.lr": 0.2}, "local.lr was 0.1 and is now 0.2"),
        ({"local.epochs": 1}, "local.epochs was 2 and is now 1"),
        ({"local.steps": 2}, "local.epochs was 2 and is now unset"),
        ({"local.batch_size": 9}, "local.batch_size was 8 and is now 9"),
        ({"local.optimizer": "adamw"}, 'local.optimizer was "sgd" and is now "adamw"'),
        ({"local.momentum": 0.5}, "local.momentum was 0.0 and is now 0.5"),
        ({"local.weight_decay": 0.5}, "local.weight_decay was 0.0 and is now 0.5"),
        ({"strategy.server_lr": 0.5}, "strategy.server_lr was 1.0 and is now 0.5"),
        ({"round.clients": 2}, "round.clients was 3 and is now 2"),
        ({"data.holdout": 0.1}, "data.holdout was 0.0 and is now 0.1"),
        ({"data.train": "pooled.npz"}, "data.train has other content"),
        ({"data.test": "pooled.npz"}, "data.test has other content"),
        ({"data.test": None}, "data.test was set and is now unset"),
        ({"model.name": "mlp"}, "model.path was set and is now unset"),
    ],
)
def test_a_change_to_past_rounds_is_refused_by_its_key(folder, simulate, overrides, cause):
    before = snapshot(folder)
    with pytest.raises(fedort.InputError, match=f"cannot resume: {re.escape(cause)}"):
        simulate({"rounds": 5} | overrides)
    assert snapshot(folder) == before


def test_one_changed_value_or_client_name_is_other_data(folder, simulate, tmp_path):
    (tmp_path / "clients/bob.npz").rename(tmp_path / "clients/bo.npz")
    with pytest.raises(fedort.InputError, match=r"data\.train has other content"):
        simulate()
    (tmp_path / "clients/bo.npz").unlink()
    x, y = federation.client_data()["bob"]
    x[5, 2] = np.nextafter(x[5, 2], np.float32(9))
    federation.save(tmp_path / "clients/bob.npz", (x, y))
    with pytest.raises(fedort.InputError, match=r"data\.train has other content"):
        simulate()


def test_changes_that_alter_no_round_are_accepted(folder, simulate, small_bundle, finished_run, tmp_path):
    (tmp_path / "clients").rename(tmp_path / "moved")
    shutil.copytree(small_bundle, tmp_path / "moved-bundle")
    x, y = federation.central_data()
    np.savez_compressed(tmp_path / "again.npz", features=x.astype(float), target=y.astype(np.uint8))
    moves = {"data.train": "moved", "data.test": "again.npz", "model.path": "moved-bundle"}
    spelled_out = {"data.clients": 3, "round.clients": 3, "local.weight_decay": 0}
    assert simulate(moves | spelled_out | {"eval_every": 2}).metrics == finished_run.metrics


def test_an_onnx_file_trains_as_its_bundle_does_and_is_known_by_digest(simulate, finished_run, tmp_path):
    federation.write_model(tmp_path / "first.onnx")
    assert_same_weights(simulate({"model.path": "first.onnx"}).weights(), finished_run.weights())
    (tmp_path / "first.onnx").rename(tmp_path / "moved.onnx")
    assert len(simulate({"model.path": "moved.onnx", "rounds": 4}).metrics) == 4
    with pytest.raises(fedort.InputError, match=r"cannot resume: model\.freeze was unset"):
        simulate({"model.path": "moved.onnx", "rounds": 4, "model.freeze": ["w1"]})
    federation.write_model(tmp_path / "moved.onnx", finished_run.weights())
    with pytest.raises(fedort.InputError, match=r"cannot resume: model\.path has other content"):
        simulate({"model.path": "moved.onnx", "rounds": 4})


@pytest.mark.parametrize(("key", "value"), [("loss", "mse"), ("freeze", ["w1"]), ("train", ["b*"])])
def test_model_keys_may_not_contradict_a_bundle(simulate, tmp_path, key, value):
    with pytest.raises(fedort.InputError, match=rf"model\.{key} contradicts how the bundle was prepared"):
        simulate({f"model.{key}": value}, "new/run")
    assert not (tmp_path / "new").exists()


def test_model_keys_may_repeat_a_bundle(folder, simulate):
    assert len(simulate({"model.loss": "cross-entropy", "model.freeze": []}).metrics) == 3


def test_a_server_does_not_resume_a_simulation(folder, experiment_file):
    experiment = fedort.Experiment.load(experiment_file, {"data.clients": 3})
    with pytest.raises(fedort.InputError, match="made by fedort simulate, not fedort server"):
        fedort.Server(experiment, folder, listen="127.0.0.1:0").start()


def test_keep_rounds_drops_old_weights_and_no_metrics(folder, simulate):
    run = simulate({"rounds": 5, "keep_rounds": 2})
    assert (run.kept_rounds, len(run.metrics)) == ([4, 5], 5)
    with pytest.raises(fedort.InputError, match="round 3 is not kept; it has rounds 4 to 5"):
        run.weights(3)
    assert simulate({"rounds": 6, "keep_rounds": 1}).kept_rounds == [6]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("run.json", None, "run.json is missing"),
        ("run.json", lambda raw: raw[:50], "run.json: the file is damaged"),
        ("run.json", lambda raw: raw.replace(b'"format": 2', b'"format": 3'), "has format 3"),
        ("run.json", lambda raw: raw.replace(b'"rounds": 3', b'"rounds": 7'), "checksum does not match"),
        ("bundle/bundle.json", lambda raw: raw + b" ", "bundle.json: the file is damaged"),
        ("bundle/training_model.onnx", lambda raw: raw[:-1], "training_model.onnx: the file is damaged"),
    ],
)
def test_a_damaged_run_is_refused_and_left_alone(folder, simulate, name, damage, cause):
    if damage:
        (folder / name).write_bytes(damage((folder / name).read_bytes()))
    else:
        (folder / name).unlink()
    before = snapshot(folder)
    with pytest.raises(fedort.InputError, match=re.escape(cause)):
        simulate({"rounds": 4})
    assert snapshot(folder) == before


def test_the_folder_records_the_resolved_experiment_and_versions(finished_run):
    header = json.loads((finished_run.folder / "run.json").read_text())
    assert header["format"] == 2
    assert header["experiment"]["round"]["clients"] == header["experiment"]["data"]["clients"] == 3
    assert header["experiment"]["strategy"]["name"] == "fedavg"
    assert header["versions"]["numpy"] == np.__version__
    assert {"python", "fedort", "onnx", "engine", *wheels.installed()} <= header["versions"].keys()


def test_a_schedule_keeps_its_first_length_when_the_run_is_extended(simulate):
    simulate({"rounds": 2, "local.schedule": "linear"})
    assert [line["lr"] for line in simulate({"local.schedule": "linear"}).metrics] == [0.1, 0.05, 0.05]
    with pytest.raises(fedort.InputError, match=r"local\.schedule\.kind was \"linear\" and is now unset"):
        simulate()


def test_early_stopping_keeps_the_best_round_and_can_be_relaxed(simulate, cli, tmp_path):
    def score(round):
        round.metrics["score"] = [1, 5, 2, 3, 4, 4][round.number - 1]

    overrides = {"rounds": 6, "keep_rounds": 1, "stopping": {"metric": "score", "patience": 2}}
    for _ in range(2):
        run = simulate(overrides, callbacks=[score])
        assert (run.best_round, run.kept_rounds) == (2, [2, 4])
    assert run.metrics[-1]["stopped"] == "score did not improve in 2 evaluations"
    assert simulate(overrides | {"stopping.patience": 3}, callbacks=[score]).kept_rounds == [2, 5]
    cli("export", run.folder, "-o", tmp_path / "best.onnx", "--round", "best").exits(0)
    assert (tmp_path / "best.onnx").read_bytes() == run.export(tmp_path / "second.onnx", 2).read_bytes()


def test_an_export_warns_of_personal_parameters_or_takes_a_client_s(simulate, cli, tmp_path):
    run = simulate({"strategy.personal": ["w2", "b2"], "rounds": 4})
    assert (
        "w2, b2 stayed on the clients"
        in cli("export", run.folder, "-o", tmp_path / "all.onnx").exits(0).stderr
    )
    assert cli("export", run.folder, "-o", tmp_path / "bob.onnx", "--client", "bob").exits(0).stderr == ""
    x, _ = federation.central_data()
    logits = fedort.Predictor(tmp_path / "bob.onnx")(x)
    assert (logits.argmax(axis=1) == federation.forward(run.weights(client="bob"), x)[1].argmax(axis=1)).all()
    assert not np.allclose(logits, fedort.Predictor(tmp_path / "all.onnx")(x), atol=0.1)
    for client, number, cause in ("nobody", None, "has not trained"), ("bob", 1, "only its latest"):
        with pytest.raises(fedort.InputError, match=cause):
            run.weights(number, client=client)


def test_a_run_from_before_a_key_existed_resumes_with_its_default(simulate):
    with editing(simulate({"rounds": 1}).folder / "run.json") as header:
        header["identity"] = {k: v for k, v in header["identity"].items() if not k.startswith("compression.")}
    with pytest.raises(fedort.InputError, match=r'compression\.download was "none" and is now "fp16"'):
        simulate({"compression.download": "fp16"})
    assert len(simulate().metrics) == 3
