"""Going on after files have been lost, damaged or restored from an older copy."""

import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import fedort
from fedort.privacy import accounting
from fedort.store.checksums import DamagedError
from fedort.store.run import read_checkpoint, read_header
from tests.formats import make
from tests.support import federation
from tests.support.commands import PATIENCE
from tests.support.devices import Device, leased
from tests.support.federation import assert_same_weights, snapshot, untimed
from tests.support.systems import IS_WINDOWS

PERSONAL = {"strategy.personal": ["b2"]}
PRIVATE = {"privacy.clip": 0.1, "privacy.noise_multiplier": 1.5}
LOCAL_NOISE = PRIVATE | {"privacy.local_noise": True}


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))


def restore(copy, folder):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


@pytest.fixture
def folder(finished_run, tmp_path):
    return shutil.copytree(finished_run.folder, tmp_path / "run")


@pytest.fixture
def federate(serve, tmp_path):
    """Serves the run to one device, which keeps its state and its model, until the run is complete."""

    def run(overrides, on_round=None, **options):
        server, state = serve(overrides, on_round=on_round), tmp_path / "state"
        data, model = tmp_path / "clients/ada.npz", tmp_path / "kept.onnx"
        try:
            fedort.Client(server.address, data, state_dir=state, model=model, **options).run()
            return server.wait(PATIENCE)
        finally:
            server.stop()

    return run


def test_a_run_says_that_it_goes_back_to_the_newest_sound_checkpoint(folder, simulate, finished_run, caplog):
    (folder / "rounds/000003.safetensors").unlink()
    edit(folder / "rounds/000002.safetensors", b"cyd", b"cye")
    with pytest.raises(fedort.InputError, match=r"000003\.safetensors: the checkpoint is missing"):
        fedort.Run(folder).weights()
    heard = []
    run = simulate(on_round=heard.append)
    assert "000003.safetensors: the checkpoint is missing; going back to round 1" in caplog.text
    assert run.metrics == finished_run.metrics[:1] + heard
    assert_same_weights(run.weights(), finished_run.weights())


def test_lost_metrics_come_back_from_the_checkpoints(folder, simulate, finished_run):
    (folder / "metrics.jsonl").unlink()
    assert_same_weights(fedort.Run(folder).weights(), finished_run.weights())
    assert simulate().metrics == finished_run.metrics
    assert (folder / "metrics.jsonl").read_bytes() == (finished_run.folder / "metrics.jsonl").read_bytes()


@pytest.mark.parametrize("name", ["metrics.jsonl", "rounds/000003.safetensors"])
def test_a_run_that_has_no_copy_of_a_lost_file_is_left_alone(folder, simulate, finished_run, name):
    simulate({"keep_rounds": 1})
    (folder / name).unlink()
    before = snapshot(folder)
    with pytest.raises(fedort.InputError, match=re.escape(str(Path(name)))):
        simulate()
    assert snapshot(folder) == before
    if name == "metrics.jsonl":
        exports = (run.export(folder.parent / "model.onnx") for run in (fedort.Run(folder), finished_run))
        assert len({path.read_bytes() for path in exports}) == 1


def test_a_checkpoint_that_cannot_be_opened_is_not_taken_for_a_damaged_one(folder, simulate):
    (path := folder / "rounds/000003.safetensors").unlink()
    path.mkdir()
    with pytest.raises(PermissionError if IS_WINDOWS else IsADirectoryError):
        simulate()
    assert len(fedort.Run(folder).metrics) == 3


def test_a_copy_whose_parts_are_of_different_rounds_resumes(simulate, tmp_path):
    """As `cp -r` makes while a run goes on."""
    overrides, folder = {"strategy.name": "scaffold", "rounds": 5, "data.holdout": 0.2}, tmp_path / "run"
    whole = simulate(
        overrides, "whole", on_round=lambda m: shutil.copytree(tmp_path / "whole", tmp_path / str(m["round"]))
    )
    for metrics, rounds, clients in (1, 4, 4), (4, 2, 4), (4, 4, 2):
        shutil.copytree(tmp_path / str(metrics), folder)
        restore(tmp_path / f"{rounds}/rounds", folder / "rounds")
        restore(tmp_path / f"{clients}/clients", folder / "clients")
        run = simulate(overrides)
        assert_same_weights(run.weights(), whole.weights())
        assert untimed(run.metrics) == untimed(whole.metrics)
        shutil.rmtree(folder)


def test_a_deleted_clients_folder_is_an_error(simulate):
    folder = simulate(PERSONAL).folder
    shutil.rmtree(folder / "clients")
    before = snapshot(folder)
    with pytest.raises(fedort.InputError, match=r"run.clients.\w+.000003\.safetensors: .* is missing"):
        simulate(PERSONAL | {"rounds": 4})
    assert snapshot(folder) == before


def test_a_clients_folder_that_is_deleted_during_a_run_is_an_error(simulate, tmp_path):
    with pytest.raises(fedort.InputError, match=r"run.clients.\w+.000001\.safetensors: .* is missing"):
        simulate(PERSONAL, on_round=lambda _: shutil.rmtree(tmp_path / "run/clients"))


def test_format_1_is_checked_as_far_as_it_can_be(tmp_path, caplog):
    stored = shutil.copytree(Path(make.__file__).with_name("1"), tmp_path / "stored")
    shutil.rmtree(stored / "simulated/clients")
    with pytest.raises(DamagedError, match=r"simulated.clients."):
        make.run(stored, "simulated", 3)

    spent = fedort.Run(stored / "private").metrics[-1]["epsilon"]
    edit(stored / "private/rounds/000002.safetensors", b'"releases\\": 2', b'"releases\\": 0')
    assert make.run(stored, "private", 2).metrics[-1]["epsilon"] >= spent
    assert "ledger does not fit the run; going back to round 1" in caplog.text

    edit(stored / "buffered/run.json", b'"stopping"', b'"stoppinf"')
    with pytest.raises(DamagedError, match=r"buffered.run\.json: the file is damaged: it lacks 'stopping'"):
        fedort.Run(stored / "buffered")

    (stored / "deployed/unmasking.json").write_text('{"round": 2, "survivors": ["ada"], "format": 1}')
    with fedort.Server(
        fedort.Experiment.load(stored / "experiment.toml", make.RUNS["deployed"]),
        stored / "deployed",
        listen="127.0.0.1:0",
    ):
        header = read_header(stored / "deployed")
    assert (header.format, header.fixed_cohort.clients) == (2, ("ada",))


def test_a_callback_predicts_with_its_own_rounds_model(simulate, tmp_path):
    x, seen = federation.central_data()[0], []
    run = simulate(callbacks=[lambda _: seen.append(fedort.Predictor(tmp_path / "run")(x))])
    np.testing.assert_array_equal(seen, [fedort.Predictor(run, round=number)(x) for number in (1, 2, 3)])


def test_a_servers_lost_private_rounds_stay_spent(federate, tmp_path, caplog):
    before = federate(PRIVATE | {"rounds": 3}).metrics
    for number in 2, 3:
        (tmp_path / f"run/rounds/00000{number}.safetensors").unlink()
    run = federate(PRIVATE | {"rounds": 4})
    assert "round 3 may have been published" in caplog.text
    assert [line["clients"] for line in run.metrics] == [1, 0, 0, 1] and run.metrics[0] == before[0]
    assert [line["epsilon"] for line in run.metrics] == [
        accounting.epsilon([accounting.Gaussian(1.5, 1, n)], 1e-5) for n in (1, 2, 3, 4)
    ]
    assert_same_weights(run.weights(3), run.weights(1))


def test_a_round_that_devices_began_from_lost_weights_stays_spent_too(federate, serve, tmp_path):
    federate(LOCAL_NOISE | {"rounds": 2})
    server = serve(LOCAL_NOISE | {"rounds": 4})
    leased(server, "ada")
    server.stop()
    (tmp_path / "run/rounds/000002.safetensors").unlink()
    run = federate(LOCAL_NOISE | {"rounds": 4})
    assert [line["clients"] for line in run.metrics] == [1, 0, 0, 1]
    assert read_checkpoint(run.folder, 4).ledger.releases == 4


def test_settings_are_fixed_once_devices_have_been_asked_for_local_noise(serve):
    serve(LOCAL_NOISE | {"privacy.clip": 0.3}).stop()  # nobody has been asked yet
    server = serve(LOCAL_NOISE)
    leased(server, "ada")
    server.stop()
    for key, value in ("privacy.clip", 0.2), ("privacy.noise_multiplier", 1), ("seed", 1):
        with pytest.raises(fedort.InputError, match=f"{key}.* noisy updates for round 1"):
            serve(LOCAL_NOISE | {key: value})
    assert Device(serve(LOCAL_NOISE).address, "ada").take_lease().round == 1


def test_a_device_draws_no_second_noise_for_a_server_that_has_forgotten_the_first(federate, serve, tmp_path):
    serve(LOCAL_NOISE).stop()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    federate(LOCAL_NOISE)
    restore(tmp_path / "copy", tmp_path / "run")
    with pytest.raises(fedort.InputError, match="already drawn its noise for round 1"):
        federate(LOCAL_NOISE | {"privacy.clip": 0.2})
    assert fedort.Run(tmp_path / "run").metrics == []


def test_a_device_goes_back_with_a_server_that_lost_its_newest_checkpoint(federate, simulate, tmp_path):
    overrides = PERSONAL | {"rounds": 4}
    federate(overrides, lambda m: m["round"] == 3 and shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    model = (tmp_path / "kept.onnx").read_bytes()
    restore(tmp_path / "copy", tmp_path / "run")  # the device has already trained for round 4
    (tmp_path / "run/rounds/000003.safetensors").write_bytes(b"")
    federate(overrides)
    assert (tmp_path / "kept.onnx").read_bytes() == model


@pytest.mark.parametrize("restored", [0, 1])
def test_a_device_keeps_its_personal_layers_when_the_server_is_restored(
    federate, serve, tmp_path, caplog, restored
):
    federate(PERSONAL) if restored else serve(PERSONAL).stop()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    federate(PERSONAL | {"rounds": 5, "server.keep_states": 2})  # too few to go back that far
    learned = personal_layer(tmp_path / "kept.onnx")
    assert not np.array_equal(learned, federation.initial_weights()["b2"])

    restore(tmp_path / "copy", tmp_path / "run")
    (tmp_path / "kept.onnx").unlink()
    federate(PERSONAL | ({} if restored else {"local.lr": 0}))  # neither trains it further
    np.testing.assert_array_equal(personal_layer(tmp_path / "kept.onnx"), learned)
    assert caplog.text.count("keeps what it had learned by round 5") == 1


def personal_layer(path):
    tensor = next(tensor for tensor in onnx.load(path).graph.initializer if tensor.name == "b2")
    return onnx.numpy_helper.to_array(tensor)


def test_a_devices_lost_state_is_an_error_whose_advice_works(federate, tmp_path, caplog):
    federate(PERSONAL)
    (path := max((tmp_path / "state/kept").rglob("*.safetensors"))).unlink()
    with pytest.raises(fedort.InputError, match=re.escape(f"or delete {path.parent} to start")):
        federate(PERSONAL | {"rounds": 2})
    shutil.rmtree(path.parent)
    assert len(federate(PERSONAL | {"rounds": 2}).metrics) == 2 and "starts afresh" in caplog.text


@pytest.mark.parametrize("overrides", [{}, PERSONAL], ids=["shared", "personal"])
def test_a_new_run_replaces_a_devices_model_only_with_a_trained_one(federate, serve, tmp_path, overrides):
    federate(overrides)
    path, seen = tmp_path / "kept.onnx", []
    trained = path.read_bytes()
    shutil.rmtree(tmp_path / "run")
    if overrides:  # the shared weights are trained, and this device's own are not
        server = serve(overrides)
        fedort.Client(server.address, tmp_path / "clients/bob.npz").run()
        server.wait(PATIENCE)
    federate(
        overrides | {"rounds": 2},
        on_progress=lambda now: now.stage == "training" and seen.append(path.read_bytes()),
    )
    assert seen[0] == trained != path.read_bytes()


@pytest.mark.parametrize(
    "round_number",
    [pytest.param(0, marks=pytest.mark.posix("deleting an open file")), 1],
    ids=["while it is fetched", "before it is loaded"],
)
def test_a_cached_bundle_that_is_deleted_during_a_start_is_fetched_again(federate, tmp_path, round_number):
    cache, deleted = tmp_path / "state/cached-bundle", []

    def delete_once(now):
        if (now.stage, now.round) == ("downloading", round_number) and not deleted:
            deleted.append(shutil.rmtree(cache))

    (tmp_path / "kept.onnx").touch()
    assert federate({}, on_progress=delete_once).metrics[0]["clients"] == 1
    assert deleted and (cache / "bundle.json").exists()
