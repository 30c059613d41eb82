import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedort import Experiment, InputError
from fedort.config.validation import flatten

LEAST = {"rounds": 2, "model": {"name": "mlp"}}
TEXT = 'rounds = 2\n[model]\npath = "modèle.onnx"\n[local]\nepochs = 3\n'


@pytest.fixture
def file(tmp_path):
    (tmp_path / "experiment.toml").write_text(TEXT, "utf-8")
    return tmp_path / "experiment.toml"


def test_defaults():
    set_keys = {k: v for k, v in flatten(Experiment.from_dict(LEAST).to_dict()).items() if v is not None}
    expected = {"seed": 0, "eval_every": 1, "data.partition.kind": "iid", "strategy.name": "fedavg"}
    expected |= {"local.batch_size": 32, "local.optimizer": "sgd", "local.lr": 0.01, "local.momentum": 0}
    assert expected.items() <= set_keys.items()


def test_paths_are_relative_to_the_file(file, tmp_path):
    experiment = Experiment.load(file, {"data.train": "~nobody-at-all/a.npz", "data.test": "~/b.npz"})
    assert experiment.model.path == str(tmp_path / "modèle.onnx")
    assert experiment.data.train == str(tmp_path / "~nobody-at-all/a.npz")
    assert experiment.data.test == str(Path.home() / "b.npz")


def test_an_overriding_path_may_be_relative_to_the_shell(file, tmp_path, monkeypatch):
    (tmp_path / "shell").mkdir()
    (tmp_path / "shell/a.npz").touch()
    monkeypatch.chdir(tmp_path / "shell")
    assert Experiment.load(file, {"data.train": "a.npz"}).data.train == str(tmp_path / "shell/a.npz")
    (tmp_path / "a.npz").touch()
    assert Experiment.load(file, {"data.train": "a.npz"}).data.train == str(tmp_path / "a.npz")


def test_built_in_data_brings_its_test_set(file):
    assert Experiment.load(file, {"data.train": "fashion-mnist"}).data.test == "fashion-mnist"


def test_an_override_displaces_its_rival_and_an_empty_one_unsets(file):
    experiment = Experiment.load(file, {"local.steps": np.int64(5), "model.name": "cnn", "data.train": ""})
    assert (experiment.local.steps, experiment.local.epochs) == (5, None)
    assert (experiment.model.name, experiment.model.path, experiment.data.train) == ("cnn", None, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_editors_save_them(file, encoding, newline):
    expected = Experiment.load(file)
    file.write_text(TEXT, encoding, newline=newline)
    assert Experiment.load(file) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"ronds": 1}, "unknown key ronds; did you mean rounds?"),
        ({"local.batchsize": 1}, "unknown key local.batchsize; did you mean batch_size?"),
        ({"lr": 1}, "unknown key lr; did you mean local.lr?"),
        ({"local.optimizer": "adamww"}, "local.optimizer: unknown value 'adamww'; did you mean adamw?"),
        (
            {"model.loss": "crossentropy"},
            "model.loss: unknown kind 'crossentropy'; did you mean cross-entropy?",
        ),
        ({"rounds": 0}, "rounds: expected a whole number >= 1"),
        ({"rounds": 2.5}, "rounds: expected a whole number, got a number"),
        ({"local.lr": "fast"}, "local.lr: expected a number, got text"),
        ({"local.lr": float("nan")}, "local.lr: expected a number >= 0"),
        ({"local.steps": 1, "local.epochs": 1}, "local: give epochs or steps, not both"),
        ({"local.optimizer": "adamw", "local.momentum": 0.9}, "local: momentum belongs to sgd"),
        ({"model.path": ""}, "model: give either path"),
        ({"model.path": "a\0b"}, "model.path: 'a\\x00b' holds a character that is not text"),
        ({"round.clients": 3, "data.clients": 2}, "round.clients is 3, but data.clients is only 2"),
        ({"rounds.more": 1}, "cannot set rounds.more"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(file, overrides, message):
    with pytest.raises(InputError, match=re.escape(f"{file}: {message}")):
        Experiment.load(file, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "rounds is required"),
        ("rounds = 1", "model is required"),
        ("\nrounds = = 1", "TOML.*line 2"),
        ("rounds =\xa01", "line 1.*is a no-break space"),
        ("\nmodel = “a.onnx”", "line 2.*is a left double quotation mark"),
    ],
)
def test_an_incomplete_or_malformed_file(file, text, message):
    file.write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        Experiment.load(file)


KEYS = [*flatten(Experiment.from_dict(LEAST).to_dict()), "model", "data", "local", "model.head.classes", ""]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.dates() | st.text("a~./\0\udc80é")
VALUES = st.recursive(
    SCALARS | st.sampled_from([1, 0.5, "mse", "a.onnx", "adamw", "fashion-mnist"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["kind", "name", "lr", "?"]), inner),
    max_leaves=3,
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=2))
def test_any_setting_is_refused_in_one_line_or_survives_a_round_trip(overrides):
    try:
        experiment = Experiment.from_dict(LEAST).override(overrides)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert Experiment.from_dict(experiment.to_dict()) == experiment


def test_a_key_can_be_set_within_a_shorthand():
    tables = {"privacy": {"clip": 0.5, "epsilon": 1}, "compression": {"upload": "top-k"}}
    experiment = Experiment._parse(
        {"rounds": 1, "model": {"name": "mlp"}} | tables,
        {"privacy.clip.kind": "adaptive", "compression.upload.fraction": 0.5},
        Path(),
    )
    assert (experiment.privacy.clip.kind, experiment.privacy.clip.norm) == ("adaptive", 0.5)
    assert experiment.compression.upload.fraction == 0.5
    assert (
        experiment.override({"privacy.clip": "adaptive", "compression.upload.kind": "int8"}).privacy.clip.norm
        is None
    )
