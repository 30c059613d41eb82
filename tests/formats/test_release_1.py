"""Release 1's server and clients, built from its commit, each federate with today's."""

import json
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import pytest

import fedort
from tests.support.commands import as_options
from tests.support.federation import assert_same_weights

COMMIT = "9edd1e59bc64e0545a0db30f49291ba143540c78"
HERE = Path(__file__).parent
STRATEGY = {"data.clients": 3, "strategy.name": "scaffold", "strategy.personal": ["b2"]}
SECURE = {"privacy.secure_aggregation": True, "privacy.max_dropout": 0}  # so every sum is of all three

pytestmark = pytest.mark.posix("release 1")


@pytest.fixture(scope="module")
def release_1(tmp_path_factory):
    """A folder with release 1's package. `python -m fedort` runs that package when it is started there."""
    folder = tmp_path_factory.mktemp("release-1")
    archive = subprocess.run(["git", "archive", COMMIT, "fedort"], cwd=HERE.parents[1], capture_output=True)
    if archive.returncode:
        pytest.fail(
            f"these tests need release 1, commit {COMMIT}, in the repository's history. "
            f"In a shallow clone, run git fetch --unshallow. git says: {archive.stderr.decode()}",
            pytrace=False,
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def stored_format(path):
    return json.loads(path.read_text())["format"]


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True], ids=["plain", "secure"])
@pytest.mark.parametrize("old_side", ["server", "clients"])
def test_they_reach_the_simulation_s_weights(release_1, cli, tmp_path, old_side, secure):
    experiment = shutil.copytree(HERE / "1", tmp_path / "stored") / "experiment.toml"
    overrides = STRATEGY | (SECURE if secure else {})
    # Each server prepares the model itself, except that release 1 cannot on stock onnxruntime.
    is_stock = any(metadata.distributions(name="onnxruntime"))
    model = "bundle" if old_side == "server" and is_stock else "model.onnx"
    overrides["model.path"] = str(experiment.with_name(model))
    server_cwd, client_cwd = (release_1, tmp_path) if old_side == "server" else (tmp_path, release_1)

    options = "-o", tmp_path / "served", "--listen", "127.0.0.1:0", *as_options(overrides)
    server = cli("server", experiment, *options, cwd=server_cwd)
    address = server.says(r"listening on (\S+) ")[1]
    clients = []
    for name, engine in {"ada": "auto", "bob": "portable", "cyd": "auto"}.items():
        options = "--state-dir", tmp_path / name, "--engine", engine, *["--secure-only"] * secure
        clients.append(
            cli.client(address, experiment.parent / f"clients/{name}.npz", *options, cwd=client_cwd)
        )
    for command in *clients, server:
        command.exits(0)

    # Only release 1 writes format 1, so this shows which code ran on each side.
    assert (stored_format(tmp_path / "served" / "run.json") == 1) == (old_side == "server")
    assert (stored_format(tmp_path / "ada" / "client.json") == 1) == (old_side == "clients")
    served = fedort.Run(tmp_path / "served")
    assert [line["clients"] for line in served.metrics] == [3, 3, 3]
    simulated = fedort.simulate(
        fedort.Experiment.load(experiment, overrides), tmp_path / "simulated", workers=1
    )
    assert_same_weights(served.weights(), simulated.weights(), 1e-6)


def test_a_released_device_refuses_to_train_without_the_augmentation(release_1, cli, serve, tmp_path):
    server = serve({"data.augment": "noise"})
    device = cli.client(server.address, tmp_path / "clients" / "ada.npz", cwd=release_1)
    device.fails("unknown field `augment`", "upgrade it")
    assert fedort.Run(tmp_path / "run").metrics == []


@pytest.mark.parametrize(
    ("keys", "novelty"),
    [({"strategy.name": "fedsam"}, "algorithm"), ({"local.clip_norm": 1}, "local.clip_norm")],
)
def test_a_released_device_is_told_that_it_is_too_old_and_the_server_names_it(
    release_1, cli, serve, tmp_path, caplog, keys, novelty
):
    server = serve(keys)
    cli.client(server.address, tmp_path / "clients" / "ada.npz", cwd=release_1).fails("too old", novelty)
    assert "client ada has a fedort that is too old" in caplog.text
    assert fedort.Client(server.address, tmp_path / "clients" / "bob.npz").run()
    assert server.wait(60).metrics[0]["clients"] == 1


SEEDED = """
import numpy as np

class Noisy:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __len__(self):
        return 9

    def __getitem__(self, at):
        return self.random.normal(at, size=6).astype(np.float32), at % 3
"""


def test_a_released_run_of_a_dataset_that_seeds_itself_goes_on(release_1, cli, tmp_path):
    experiment = shutil.copytree(HERE / "1", tmp_path / "stored") / "experiment.toml"
    (code := tmp_path / "seeded.py").write_text(SEEDED)
    keys = {
        "data.train": f"{code}:Noisy",
        "data.clients": 2,
        "model.path": str(experiment.with_name("bundle")),
    }
    cli.simulate(experiment, tmp_path / "run", keys | {"rounds": 1}, cwd=release_1).exits(0)
    cli.simulate(experiment, tmp_path / "run", keys | {"rounds": 2}).exits(0)
    code.write_text(SEEDED.replace("normal(at", "normal(-at"))
    cli.simulate(experiment, tmp_path / "run", keys | {"rounds": 3}).fails("data.train has other content")


def test_a_released_run_keeps_its_statistics_though_it_lacks_the_newer_keys(release_1, cli, tmp_path):
    experiment = shutil.copytree(HERE / "1", tmp_path / "stored") / "experiment.toml"
    keys = {"data.standardize": True, "model.path": str(experiment.with_name("bundle"))}
    first = cli.simulate(experiment, tmp_path / "run", keys | {"rounds": 1}, cwd=release_1).exits(0)
    resumed = cli.simulate(experiment, tmp_path / "run", keys | {"rounds": 2}).exits(0)
    assert "standardizing" in first.stderr
    assert "resuming" in resumed.stderr and "standardizing" not in resumed.stderr
