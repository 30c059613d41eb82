import numpy as np
import pytest

import fedort
from tests.support.bundles import MODELS, prepared

POOLED = {"data.train": "pooled.npz"}


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (POOLED | {"data.clients": 401}, "400 examples are too few"),
        (
            POOLED | {"data.clients": 50, "data.partition": {"kind": "dirichlet", "alpha": 1e-3}},
            "Dirichlet draws",
        ),
        ({"data.partition": "shards"}, "splits one file"),
        ({"strategy.name": "krum"}, "krum needs byzantine"),
        (
            {"strategy": {"name": "krum", "byzantine": 1}},
            "at least 5 updates a round, and round.clients is 3",
        ),
        (POOLED | {"strategy": {"name": "krum", "byzantine": 1}, "round.min_clients": 4}, "min_clients is 4"),
        ({"strategy.name": "scaffold", "local.optimizer": "adamw"}, "SCAFFOLD .* needs local.optimizer"),
        ({"strategy.name": "fednova", "local.optimizer": "adamw"}, "FedNova .* needs local.optimizer"),
        ({"strategy.name": "fedbuff", "round.deadline": 5}, "takes no round.min_clients"),
        ({"strategy": {"name": "fedbuff", "concurrency": 4}}, "only 3 clients"),
        ({"strategy.name": "fedprocs"}, "did you mean fedprox"),
        ({"strategy.mu": 0.1}, "mu belongs to fedprox or ditto or moon or pfedme, not to fedavg"),
        ({"strategy.personal": "w3"}, "w3 matches no parameter"),
        ({"round.min_clients": 4}, "round.min_clients is 4, but round.clients is only 3"),
        ({"round.over_select": 0.3}, "1.3 invites 30% more"),
        ({"stopping.metric": "holdout_loss"}, "needs data.holdout"),
        ({"stopping.metric": "test_acc"}, "did you mean test_accuracy"),
        ({"fleet.dropout": 2}, "dropout is a share"),
        ({"fleet.speed": {"low": 1}}, "give a number"),
    ],
)
def test_the_impossible_is_refused_before_any_training(simulate, tmp_path, overrides, reason):
    with pytest.raises(fedort.InputError, match=reason):
        simulate(overrides)
    assert not (tmp_path / "run").exists()


def test_a_server_needs_the_population_for_scaffold(experiment_file, tmp_path):
    experiment = fedort.Experiment.load(experiment_file, {"strategy.name": "scaffold", "round.clients": 2})
    with pytest.raises(fedort.InputError, match=r"needs data\.clients"):
        fedort.Server(experiment, tmp_path / "run", listen="127.0.0.1:0").start()


@pytest.fixture(scope="module")
def batch_norm_bundle(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("bn"), MODELS / "bn_train_op17" / "model.onnx")


@pytest.mark.parametrize(
    "strategy", [{"name": "fedadam", "server_lr": 0.1}, {"name": "fedbuff", "concurrency": 6}]
)
def test_batch_norm_variances_stay_positive(batch_norm_bundle, tmp_path, strategy):
    """Small inputs pull the variances from 1 to near 0, which momentum or a stale change would overshoot."""
    manifest = fedort.Trainer(batch_norm_bundle).manifest
    sample = np.load(MODELS / "bn_train_op17" / "data.npz")
    shape = sample[next(name for name in sample if name not in ("y", "target"))].shape[1:]

    def data(client):
        random = np.random.default_rng(client)
        return random.normal(0, 0.01, (32, *shape)), random.integers(0, 2, 32)

    table = {
        "rounds": 20,
        "model": {"path": batch_norm_bundle},
        "data": {"clients": 6},
        "round": {"clients": 2},
    }
    experiment = fedort.Experiment.from_dict(table | {"local": {"batch_size": 4}, "strategy": strategy})
    run = fedort.simulate(experiment, tmp_path / "run", data=data, workers=1)
    names = [p.name for p in manifest.parameters if p.name.endswith("running_var")]
    variances = np.array([np.concatenate([run.weights(n)[name] for name in names]) for n in range(1, 21)])
    assert variances.min() > 0 and variances[-1].min() < 0.01
    assert all(np.isfinite(array).all() for array in run.weights().values())
