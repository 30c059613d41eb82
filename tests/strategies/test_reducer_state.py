"""What a reducer knows of its round, and keeps for the next."""

import numpy as np
import pytest

import fedort
from fedort.strategies import ServerMomentum, Strategy
from tests.support.federation import assert_same_weights


class Momentum:
    """FedAvgM, with the velocity in the reducer."""

    def __init__(self):
        self._seen = []

    def reduce(self, updates):
        counts = [updates.examples(client) for client in updates]
        loss = np.average([updates.loss(client) for client in updates], weights=counts)
        self._seen.append((updates.round, loss, updates.manifest.split(updates.weights)))
        mean = np.average([updates[client] for client in updates], axis=0, weights=counts)
        updates.state["v"] = 0.9 * updates.state.get("v", 0) + mean
        return updates.state["v"]


def test_its_state_survives_a_resume_beside_the_server_rules(experiment_file, tmp_path):
    experiment = fedort.Experiment.load(experiment_file)
    built_in = fedort.simulate(experiment.override({"strategy.name": "fedavgm"}), tmp_path / "a", workers=1)
    for rounds in 1, 3:
        reducer = Momentum()
        strategy = Strategy(reducer=reducer, server_rule=ServerMomentum(momentum=0))  # it too keeps a "v"
        run = fedort.simulate(
            experiment.override({"rounds": rounds}), tmp_path / "b", workers=1, strategy=strategy
        )
    assert_same_weights(run.weights(), built_in.weights(), 1e-6)
    number, loss, weights = reducer._seen[-1]
    assert (number, loss) == (3, pytest.approx(built_in.metrics[-1]["train_loss"]))
    assert_same_weights(weights, run.weights(2), 0)
