import os
import socket

import pytest

import fedort
from fedort.client.state import StateFolder
from tests.support import federation
from tests.support.commands import PATIENCE
from tests.support.federation import assert_same_weights

DATA = federation.client_data()["ada"]


@pytest.fixture
def server_for_one(experiment_file, tmp_path):
    def make(output="run", listen="127.0.0.1:0", **overrides):
        experiment = fedort.Experiment.load(experiment_file, {"data.clients": 1} | overrides)
        return fedort.Server(experiment, tmp_path / output, listen=listen)

    return make


@pytest.fixture
def with_torch(tmp_path):
    """An environment in which `import torch` finds something, leaves a mark and fails."""
    (tmp_path / "site/torch").mkdir(parents=True)
    mark = tmp_path / "torch-was-imported"
    (tmp_path / "site/torch/__init__.py").write_text(f"open({str(mark)!r}, 'w')\nraise RuntimeError('torch')")
    paths = [str(tmp_path / "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(paths)}, mark


def test_a_client_never_imports_torch(cli, server_for_one, with_torch, tmp_path):
    environment, mark = with_torch
    with server_for_one(**{"data.holdout": 0.2}) as server:
        cli.client(server.address, tmp_path / "clients/ada.npz", environment=environment).exits(0)
        assert len(server.wait(PATIENCE).metrics) == 3
    assert not mark.exists()
    cli.python("-c", "import torch", environment=environment).process.wait(PATIENCE)
    assert mark.exists()


@pytest.mark.training
def test_users_can_still_import_the_training_api(cli, small_bundle):
    script = (
        f"import fedort; fedort.Trainer({str(small_bundle)!r})\n"
        "import onnxruntime.training.api\n"
        "from onnxruntime.training import api, artifacts\n"
        "print(onnxruntime.training.api.Module is api.Module, artifacts.LossType.MSELoss.name)"
    )
    assert cli.python("-c", script).exits(0).stdout == "True MSELoss\n"


def test_a_state_folder_spares_downloads_and_mends_itself(server_for_one, tmp_path):
    def take_part(output):
        with server_for_one(output) as server:
            fedort.Client(server.address, DATA, id="ada", state_dir=tmp_path / "state").run()
            return server.wait(PATIENCE).weights()

    weights, cache = take_part("first"), tmp_path / "state/cached-bundle"
    kept = (cache / "eval_model.onnx").stat()
    (cache / "training_model.onnx").write_bytes(b"damaged")
    assert_same_weights(take_part("second"), weights)
    now = (cache / "eval_model.onnx").stat()
    assert (now.st_ino, now.st_mtime_ns) == (kept.st_ino, kept.st_mtime_ns)


def test_a_state_folder_serves_one_client(tmp_path):
    with StateFolder(tmp_path).locked("other"), pytest.raises(fedort.InputError, match="its own --state-dir"):
        fedort.Client("127.0.0.1:0", DATA, id="ada", state_dir=tmp_path, wait=0).run()


def test_bad_data_ends_only_its_client(cli, server_for_one, tmp_path):
    path = federation.save(tmp_path / "ada.npz", (DATA[0], DATA[1] + 1))
    with server_for_one() as server:
        cli.client(server.address, path).fails(f"{path}: array y has 3 in row", "3 classes")
        fedort.Client(server.address, DATA, id="ada").run()
        assert len(server.wait(PATIENCE).metrics) == 3


def test_a_client_follows_the_server_to_another_bundle(cli, server_for_one, small_model, tmp_path):
    other = fedort.prepare(small_model, tmp_path / "other", freeze=["*1"])
    with server_for_one("first", rounds=federation.ENDLESS) as server:
        client = cli.client(server.address, tmp_path / "clients/ada.npz")
        client.says("round 1")
    assert server_for_one("second", server.address, **{"model.path": other}).run().weights().keys() == {
        "w2",
        "b2",
    }
    client.exits(0)


def test_a_client_gives_up_on_an_absent_server(cli, experiment_file, tmp_path):
    with socket.socket() as reserved:  # bound and not listening, so that nobody else can answer
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        client = cli.client(address, tmp_path / "clients/ada.npz", "--wait", 0.2)
        client.fails(f"no answer from a server at {address}", status=1)


def test_the_id_is_the_given_one_or_the_files_stem(experiment_file, tmp_path):
    assert fedort.Client("127.0.0.1:0", tmp_path / "clients/ada.npz").id == "ada"
    assert fedort.Client("127.0.0.1:0", tmp_path / "clients/ada.npz", id="eve").id == "eve"
    with pytest.raises(fedort.InputError, match="needs an id"):
        fedort.Client("127.0.0.1:0", DATA)
    with pytest.raises(fedort.InputError, match="printable characters"):
        fedort.Client("127.0.0.1:0", DATA, id="")
