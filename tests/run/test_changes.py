"""[[changes]] in a simulation, against the same federation written out in NumPy."""

import numpy as np
import pytest

import fedort
from fedort.store.run import read_checkpoint
from tests.support.federation import (
    assert_same_weights,
    client_data,
    initial_weights,
    loss_and_accuracy,
    numpy_fedavg,
    untimed,
)

WHOLE_BATCHES = {"local.batch_size": 64}


def test_a_rollback_goes_on_from_that_round_with_each_client_s_state(simulate):
    stateful = WHOLE_BATCHES | {"strategy.name": "scaffold", "strategy.personal": "b2", "keep_rounds": 1}
    for source in 0, 2:
        changes = [{"round": 7, "back_to": source}]
        run = simulate(stateful | {"rounds": 9, "changes": changes}, f"back-{source}")
        plain = simulate(stateful | {"rounds": source + 2}, f"plain-{source}")
        assert_same_weights(run.weights(client="bob"), plain.weights(client="bob"), 1e-6)
        assert (run.metrics[6]["clients"], run.metrics[6]["back_to"]) == (0, source)


def test_a_new_rate_and_a_new_cohort_hold_from_their_round_on(simulate):
    changes = [{"round": 3, "lr": 0}, {"round": 2, "clients": 2}]
    run = simulate(WHOLE_BATCHES | {"rounds": 4, "changes": changes})
    cohorts = [read_checkpoint(run.folder, number).cohort for number in (1, 2, 3, 4)]
    assert list(map(len, cohorts)) == [3, 2, 2, 2]
    assert_same_weights(run.weights(), numpy_fedavg(client_data(), cohorts[:2])[-1][0], 1e-6)


def test_extrapolating_repeats_the_mean_step(simulate):
    run = simulate({"rounds": 4, "changes": [{"round": 4, "extrapolate": 1}]})
    first, last = run.weights(1), run.weights(3)
    assert_same_weights(run.weights(), {k: last[k] + (last[k] - first[k]) / 2 for k in last}, 1e-6)


def test_a_rollback_gives_back_no_epsilon(simulate):
    private = {"rounds": 5, "privacy.clip": 0.1, "privacy.noise_multiplier": 2}
    run, plain = simulate(private | {"changes": [{"round": 4, "back_to": 1}]}), simulate(private, "plain")
    assert [line["epsilon"] for line in run.metrics] == [line["epsilon"] for line in plain.metrics]
    assert_same_weights(run.weights(4), run.weights(1))


def test_undone_rounds_neither_use_up_patience_nor_are_the_best(simulate):
    def scores(round):
        round.metrics["score"] = [0, 1, 2, 9, 0, 0, 0, 3, 0][round.number]

    stopping = {"stopping.metric": "score", "stopping.mode": "max", "stopping.patience": 3}
    run = simulate(stopping | {"rounds": 8, "changes": [{"round": 6, "back_to": 2}]}, callbacks=[scores])
    assert (len(run.metrics), run.best_round) == (8, 7)


@pytest.mark.parametrize("strategy", ["fedavgm", "fedbuff"])
def test_changes_may_be_added_on_resuming_and_not_for_the_past(simulate, strategy):
    keys = {"strategy.name": strategy, "round.clients": 2, "rounds": 6}
    changes = [{"round": 4, "back_to": 1}, {"round": 5, "lr": 0.3}]
    simulate(keys | {"rounds": 3})
    with pytest.raises(fedort.InputError, match=r"changes in round 3 are not those .* from round 4 on"):
        simulate(keys | {"changes": [{"round": 3, "lr": 0.3}]})
    simulate(keys | {"changes": changes, "rounds": 4})
    resumed, whole = simulate(keys | {"changes": changes}), simulate(keys | {"changes": changes}, "whole")
    assert untimed(resumed.metrics) == untimed(whole.metrics)


@pytest.mark.parametrize(
    ("changes", "more", "cause"),
    [
        ([{"round": 2}], {}, "round 2 changes nothing"),
        ([{"round": 2, "back_to": 2}], {}, "only to an earlier one"),
        ([{"round": 2, "extrapolate": 1}], {}, "no step since round 1"),
        (
            [{"round": 2, "clients": 4}],
            {},
            "change in round 2: round.clients is 4, but data.clients is only 3",
        ),
        ([{"round": 4, "back_to": 1}, {"round": 6, "back_to": 2}], {}, "round 2 was undone in round 4"),
        ([{"round": 2, "clients": 1}], {"privacy.secure_aggregation": True}, "a round of one client"),
        ([{"round": 2, "clients": 2}], {"privacy.clip": 1, "privacy.epsilon": 1}, "change min_clients"),
        ([{"round": 2, "lr": 0}], {"strategy.name": "scaffold"}, "change in round 2: .*lr"),
    ],
)
def test_refusals(simulate, changes, more, cause):
    with pytest.raises(fedort.InputError, match=cause):
        simulate({"changes": changes} | more)


def test_evaluation_alone_scores_the_given_model_on_all_of_each_site_s_data(simulate):
    (line,) = (run := simulate({"rounds": 1, "evaluation.only": True})).metrics
    assert_same_weights(run.weights(), initial_weights())
    for client, data in client_data().items():
        np.testing.assert_allclose(
            line[f"holdout_loss/{client}"], loss_and_accuracy(initial_weights(), *data)[0], 1e-5
        )
