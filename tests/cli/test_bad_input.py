"""Bad input exits 2 with one message, and leaves no output."""

import numpy as np
import pytest

import fedort
from tests.support import federation
from tests.support.federation import assert_same_weights, snapshot
from tests.support.systems import IS_WINDOWS, NO_FILE

X, Y = federation.client_data()["bob"]


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


@pytest.fixture
def refuses(cli, experiment_file, tmp_path):
    def check(arguments, *words):
        before = set(tmp_path.rglob("*")), snapshot(tmp_path)
        assert cli(*arguments.split(), cwd=tmp_path).fails(*words).stderr.count("\n") == 1
        assert (set(tmp_path.rglob("*")), snapshot(tmp_path)) == before
        assert not list(cli.scratch.iterdir())

    return check


@pytest.mark.parametrize(
    ("file", "data", "words"),
    [
        ("clients/bob.npz", (X, changed(Y, 4, 3)), "array y has 3 in row 4: the model has 3 classes"),
        ("test.npz", (X, changed(Y, 2, -1)), "array y has -1 in row 2"),
        ("clients/bob.npz", (X[:0], Y[:0]), "array x has no examples"),
        ("clients/bob.npz", (changed(X, (7, 1), np.nan), Y), "array x has nan in row 7"),
    ],
    ids=["label too high", "label too low", "empty", "nan"],
)
def test_bad_data(refuses, tmp_path, file, data, words):
    federation.save(tmp_path / file, data)
    refuses("simulate experiment.toml -o new/run", f"{file}: {words}")


def test_a_target_that_would_be_broadcast(refuses, small_model, tmp_path):
    fedort.prepare(small_model, tmp_path / "regression", loss="mse")
    federation.save(tmp_path / "test.npz", (X, X[:, :1]))
    refuses(
        "simulate experiment.toml -o run --set model.path=regression --set data.train=test.npz",
        "test.npz: array y has shape (11, 1), and the model needs (11, 3)",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("simulate absent.toml -o run", "absent.toml: No such file"),
        ("simulate test.npz -o run", "test.npz: not valid TOML"),
        ("simulate experiment.toml -o run --set data.train=absent.npz", "absent.npz: No such file"),
        (
            "simulate experiment.toml -o run --set data.test=experiment.toml",
            "no column is left to be a feature",
        ),
        ("simulate experiment.toml -o run --set model.path=absent.onnx", f"absent.onnx: {NO_FILE}"),
        ("simulate experiment.toml -o run --set model.path=test.npz", "test.npz: not an ONNX"),
        ("simulate experiment.toml -o run --set local.lr", "write KEY=VALUE"),
        ("simulate experiment.toml -o run --device tpu", "unknown device 'tpu'"),
        ("simulate experiment.toml -o clients", "clients: the folder holds other files"),
        (
            "simulate experiment.toml -o test.npz/run",
            "test.npz: " if IS_WINDOWS else "test.npz/run: Not a directory",
        ),
        (f"inspect {'n' * 300}", "n" * 300 if IS_WINDOWS else "name too long"),
        ("prepare experiment.toml -o test.npz", "test.npz: it exists"),
        ("client --server 127.0.0.1:0 --wait 0 --data absent.npz", "absent.npz: No such file"),
        ("export clients -o model.onnx", "clients: not a fedort run"),
        ("inspect clients", "clients: neither a bundle nor a run"),
        ("demo -o clients", "clients: the demo would overwrite"),
    ],
    ids=lambda text: text[-30:],
)
def test_bad_arguments(refuses, arguments, words):
    refuses(arguments, words)


def test_a_mistyped_key(refuses, experiment_file):
    experiment_file.write_text(experiment_file.read_text().replace("epochs", "epoch"))
    refuses(
        "simulate experiment.toml -o run", "experiment.toml: unknown key local.epoch; did you mean epochs?"
    )


def test_harmless_differences_give_the_same_weights(simulate, finished_run, tmp_path):
    forms = {
        "ada": lambda x, y: (x.astype(np.float64), y.astype(np.int32)),
        "bob": lambda x, y: (np.asfortranarray(x), y[:, None]),
        "cyd": lambda x, y: (x.astype(">f4"), y.astype(">i8")),
    }
    for name, data in federation.client_data().items():
        federation.save(tmp_path / "clients" / f"{name}.npz", forms[name](*data))
    assert_same_weights(simulate().weights(), finished_run.weights())
