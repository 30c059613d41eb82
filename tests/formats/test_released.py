"""What each released format stored still opens, and goes on."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedort
from fedort.client import state
from fedort.store import bundle, run, tensors
from tests.formats import make
from tests.support import federation
from tests.support.federation import assert_same_weights

RELEASED = sorted(path for path in Path(__file__).parent.iterdir() if path.name.isdecimal())


@pytest.fixture(params=RELEASED, ids=lambda path: path.name)
def folder(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_at_most_one_format_is_newer_than_these(small_bundle):
    assert bundle.Bundle.open(small_bundle).index.format == 1  # released devices must read it
    assert bundle.FORMAT == run.FORMAT == state.FORMAT == tensors.FORMAT <= int(RELEASED[-1].name) + 1


@pytest.mark.parametrize("engine", ["auto", "portable"])
def test_a_bundle_trains(folder, engine):
    trainer, batch = fedort.Trainer(folder / "bundle", engine=engine), federation.examples(9, seed=3)
    trainer.backward(batch)
    assert_same_weights(dict(trainer.gradients), federation.gradients(dict(trainer.weights), *batch), 1e-6)


@pytest.mark.parametrize("name", make.RUNS)
def test_a_run_opens_exports_and_goes_on_as_if_it_were_new(folder, name, cli):
    stored, expected = fedort.Run(folder / name), np.load(folder / "weights.npz")
    assert_same_weights(
        stored.weights(), {key: expected[f"{name}/{key}"] for key in ("w1", "b1", "w2", "b2")}
    )
    x = federation.examples(5, seed=4)[0]
    logits = fedort.Predictor(stored.export(folder / "trained.onnx"))(x)
    np.testing.assert_array_equal(logits.argmax(1), federation.forward(stored.weights(), x)[1].argmax(1))
    assert len(json.loads(cli("inspect", stored.folder, "--json").exits(0).stdout)["metrics"]) == 2

    resumed, fresh = make.run(folder, name, 4), make.run(folder, name, 4, output="fresh")
    assert_same_weights(resumed.weights(), fresh.weights(), 1e-4)  # a half's last bit may round the other way


def test_the_deployed_run_does_depend_on_the_devices_state(folder):
    shutil.rmtree(folder / "devices")
    resumed, fresh = make.run(folder, "deployed", 4), make.run(folder, "deployed", 4, output="fresh")
    assert np.abs(resumed.weights()["w1"] - fresh.weights()["w1"]).max() > 1e-2


def test_a_later_format_is_refused_by_name(folder):
    path = next((folder / "devices").rglob("0*.safetensors"))
    path.write_bytes(re.sub(rb'(?<="format\\": )\d', b"9", path.read_bytes()))
    with pytest.raises(fedort.InputError, match="has format 9, and this fedort reads"):
        tensors.read_tensors(path, "client's state")
