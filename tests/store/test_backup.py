"""Backups of runs that are being written."""

import threading
import time

import pytest

import fedort
from fedort.store.backup import back_up
from fedort.store.run import read_header
from tests.support.commands import eventually
from tests.support.federation import assert_same_weights, snapshot, untimed


@pytest.mark.parametrize("keys", [{"strategy.name": "scaffold"}, {"strategy.name": "fedbuff"}], ids=str)
def test_each_backup_of_a_busy_simulation_resumes_to_its_weights(simulate, tmp_path, keys):
    keys |= {"rounds": 40, "keep_rounds": 1, "round.clients": 2, "strategy.personal": "b2"}
    thread = threading.Thread(target=simulate, args=(keys,), kwargs={"on_round": lambda _: time.sleep(0.01)})
    thread.start()
    eventually((tmp_path / "run/run.json").exists, "the run")
    rounds = []
    while thread.is_alive():  # each of three copies is brought up to date until its turn has passed
        made = back_up(tmp_path / "run", tmp_path / f"copy-{min(2, (rounds or [0])[-1] // 12)}")
        rounds.append(made.round)
    whole = fedort.Run(tmp_path / "run")
    for copy in sorted(tmp_path.glob("copy-*"))[:2]:
        resumed = simulate(keys, copy.name)
        assert untimed(resumed.metrics) == untimed(whole.metrics)
        assert_same_weights(resumed.weights(client="ada"), whole.weights(client="ada"))
    assert rounds[0] < 40


def test_a_repeat_copies_only_what_is_new_and_the_copy_exports(simulate, cli, tmp_path):
    run = simulate({"keep_rounds": 2})
    first = back_up(run.folder, copy := tmp_path / "copy")
    labels = (copy / "labels.json").stat().st_size
    assert back_up(run.folder, copy).copied_bytes == labels < first.copied_bytes / 10
    run = simulate({"keep_rounds": 2, "rounds": 4})
    new = (run.folder / "rounds/000004.safetensors").stat().st_size + labels
    assert (
        cli("backup", run.folder, "-o", copy).exits(0).stdout
        == f"{copy}: round 4, after copying {new:,} bytes\n"
    )
    assert fedort.Run(copy).kept_rounds == [3, 4] and read_header(copy).copied
    assert (
        fedort.Run(copy).export(tmp_path / "a.onnx").read_bytes()
        == run.export(tmp_path / "b.onnx").read_bytes()
    )


def test_a_backup_never_replaces_what_would_be_lost(simulate, finished_run, tmp_path):
    back_up(simulate().folder, copy := tmp_path / "copy")
    before = snapshot(copy)
    with pytest.raises(fedort.InputError, match="holds another run"):
        back_up(finished_run.folder, copy)
    with pytest.raises(fedort.InputError, match="holds other files"):
        back_up(tmp_path / "run", tmp_path / "clients")
    with pytest.raises(fedort.InputError, match="within the run"):
        back_up(tmp_path / "run", tmp_path / "run/copy")
    newest = simulate({"rounds": 4}).folder / "rounds/000004.safetensors"
    newest.write_bytes((sound := newest.read_bytes())[:-1] + bytes([sound[-1] ^ 1]))
    with pytest.raises(fedort.InputError, match=r"000004\.safetensors: the file is damaged"):
        back_up(tmp_path / "run", copy)
    assert snapshot(copy) == before

    newest.write_bytes(sound)
    simulate({"rounds": 5}, "copy")
    with pytest.raises(fedort.InputError, match="a standby has gone on from it"):
        back_up(tmp_path / "run", copy)


def test_a_standby_of_a_private_run_waits_to_be_told_what_was_released(serve, experiment_file, tmp_path, cli):
    private = {"rounds": 3, "round.clients": 1, "privacy.clip": 0.1, "privacy.noise_multiplier": 2}
    serve(private)
    back_up(tmp_path / "run", tmp_path / "copy")
    experiment = fedort.Experiment.load(experiment_file, private)
    with pytest.raises(fedort.InputError, match=r"is a backup.* --write-off ROUND.* or 0 if"):
        fedort.Server(experiment, tmp_path / "copy", listen="127.0.0.1:0").start()
    cli("steer", tmp_path / "copy", "--write-off", "0").exits(0)
    standby = fedort.Server(experiment, tmp_path / "copy", listen="127.0.0.1:0")
    with standby, pytest.raises(fedort.InputError, match="another fedort process is writing"):
        back_up(tmp_path / "run", tmp_path / "copy")
