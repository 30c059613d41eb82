"""Harm each file of a run and of a device. The result is the undisturbed one, or an error names the file."""

import random
import shutil
from contextlib import contextmanager

import pytest

import fedort
from fedort.cli.inspection import facts_of
from tests.support.commands import PATIENCE
from tests.support.damage import HARMS
from tests.support.federation import assert_same_weights, untimed

PERSONAL = {"strategy.personal": ["b2"]}
PRIVATE = PERSONAL | {"privacy.clip": {"kind": "adaptive"}, "privacy.noise_multiplier": 1}


def restore(copy, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(copy, folder)


def harmed(copy, folder, seed, pattern="**/*"):
    """For each file and each harm, makes `folder` a copy with that one fault, and yields the file."""
    names = sorted(path.relative_to(copy) for path in copy.glob(pattern) if path.is_file())
    assert names
    for place, name in enumerate(names):
        for harm in HARMS:
            restore(copy, folder)
            harm(folder / name, random.Random(f"{seed} {place} {harm.__name__}"))
            print(harm.__name__, name)  # shown if the test fails
            yield folder / name


@contextmanager
def or_an_error_that_names(path):
    try:
        yield
    except fedort.InputError as error:
        assert path.name in str(error) and str(path.parent.parent) in str(error)


@pytest.mark.parametrize(("overrides", "seed"), [(PRIVATE, 0)])
def test_a_simulation(simulate, tmp_path, overrides, seed):
    (tmp_path / "clients/cyd.npz").unlink()
    before, after = (simulate(overrides | {"rounds": n}, f"{n} rounds") for n in (2, 3))
    folder, model = tmp_path / "run", before.export(tmp_path / "model.onnx").read_bytes()
    personal = "strategy.personal" in overrides
    for path in harmed(before.folder, folder, seed):
        with or_an_error_that_names(path):
            assert fedort.Run(folder).export(tmp_path / "model.onnx").read_bytes() == model
        with or_an_error_that_names(path):
            assert facts_of(folder)["metrics"] in (before.metrics, before.metrics[:-1])  # as after a crash
            assert fedort.Run(folder).label_counts in (before.label_counts, {})
        if personal:
            with or_an_error_that_names(path):
                assert_same_weights(fedort.Run(folder).weights(client="ada"), before.weights(client="ada"))
        with or_an_error_that_names(path):
            resumed = simulate(overrides | {"rounds": 3})
            assert_same_weights(resumed.weights(), after.weights())
            assert untimed(resumed.metrics) == untimed(after.metrics)


@pytest.mark.parametrize(
    ("overrides", "pattern", "seed"),
    [(PERSONAL, "**/*", 0), (PRIVATE | {"privacy.local_noise": True}, "kept/**/*", 0)],
    ids=["personal", "local noise"],
)
def test_a_device(serve, tmp_path, overrides, pattern, seed):
    """The device has sent its update for round 2, and the server has crashed before committing that."""
    run, state, copies = tmp_path / "run", tmp_path / "state", tmp_path / "copies"

    def take_part(on_round=None, on_progress=None):
        with serve_once(on_round) as server:
            data, model = tmp_path / "clients/ada.npz", tmp_path / "kept.onnx"
            fedort.Client(server.address, data, state_dir=state, model=model, on_progress=on_progress).run()
            return server.wait(PATIENCE).weights(), model.read_bytes()

    @contextmanager
    def serve_once(on_round):
        server = serve(overrides | {"rounds": 2}, on_round=on_round)
        try:
            yield server
        finally:
            server.stop()

    weights, model = take_part(
        lambda line: line["round"] == 1 and restore(run, copies / "run"),
        lambda now: (now.stage, now.round) == ("reported", 2) and restore(state, copies / "state"),
    )
    for path in harmed(copies / "state", state, seed, pattern):
        restore(copies / "run", run)
        with or_an_error_that_names(path):
            outcome = take_part()
            assert_same_weights(outcome[0], weights)  # with local noise, only the same draw gives these
            assert outcome[1] == model
