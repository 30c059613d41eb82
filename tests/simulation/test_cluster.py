import json
import sys
import tempfile
from pathlib import Path

import pytest

import fedort
from tests.support.commands import as_options
from tests.support.federation import ENDLESS, assert_same_weights, untimed
from tests.support.isolation import isolated

CROWD = {
    "data.train": "pooled.npz",
    "data.clients": 40,
    "round.clients": 34,
    "data.holdout": 0.3,
    "eval_every": 5,
}
CROWD |= {
    "strategy.name": "scaffold",
    "strategy.personal": ["b2"],
    "local.lr": 0.01,
    "fleet.faulty": "label-flip",
}


@pytest.fixture
def ray_folder():
    with tempfile.TemporaryDirectory() as folder:  # short, since Ray keeps sockets there
        yield {"RAY_TMPDIR": folder}


@pytest.mark.slow
def test_two_nodes_give_the_pool_s_weights_though_one_is_lost(
    cli, experiment_file, simulate, tmp_path, ray_folder
):
    script, overrides = Path(__file__).with_name("two_nodes.py"), json.dumps(CROWD | {"rounds": ENDLESS})
    command = cli.python(
        *isolated(script, experiment_file, tmp_path / "ray", overrides), environment=ray_folder
    )
    assert {"killed a worker", "killed a node"} <= set(command.exits(0).stdout.splitlines())
    on_ray = fedort.Run(tmp_path / "ray")
    pooled = simulate(CROWD | {"rounds": len(on_ray.metrics)})
    assert_same_weights(on_ray.weights(), pooled.weights())
    assert untimed(on_ray.metrics)[:-1] == untimed(pooled.metrics)[:-1]


@pytest.mark.slow
def test_without_an_address_ray_starts_here(cli, experiment_file, finished_run, tmp_path, ray_folder):
    arguments = ["simulate", experiment_file, "-o", tmp_path / "ray", "--backend", "ray", "--workers", 1]
    cli.python(*isolated("-m", "fedort", *arguments), environment=ray_folder).exits(0)
    assert_same_weights(fedort.Run(tmp_path / "ray").weights(), finished_run.weights())


@pytest.mark.slow
@pytest.mark.parametrize("train", ["clients", "tests.support.datasets:Jittered"])
def test_augmentation_is_the_pool_s(cli, experiment_file, simulate, tmp_path, ray_folder, train):
    keys = {"data.train": train, "data.clients": 3, "data.augment": "noise"}
    arguments = ["simulate", experiment_file, "-o", tmp_path / "ray", "--backend", "ray", "--workers", 1]
    cli.python(*isolated("-m", "fedort", *arguments, *as_options(keys)), environment=ray_folder).exits(0)
    assert_same_weights(fedort.Run(tmp_path / "ray").weights(), simulate(keys).weights())


def test_a_missing_ray_names_the_extra(simulate, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fedort.InputError, match=r'pip install "fedort\[ray\]"'):
        simulate(backend="ray")
