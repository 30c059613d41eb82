"""Participation limits, in a simulation."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedort
from fedort.config.settings import LocalSettings, PrivacySettings
from fedort.coordinator.cohorts import Cohorts
from fedort.rounds.messages import Checkpoint, Limits, Task
from fedort.store.run import read_checkpoint
from tests.privacy.test_adaptive_accounts import gaussian_epsilon

LIMITED = {"data.train": "pooled.npz", "data.clients": 14, "round.clients": 3, "rounds": 12}
LIMITED |= {"privacy": {"clip": 0.1, "noise_multiplier": 2, "max_participations": 3, "min_separation": 3}}
FLEET = {"fleet.speed": {"low": 10, "high": 100}}


@given(st.integers(1, 5), st.integers(1, 6), st.integers(1, 4), st.integers(1, 30), st.randoms())
def test_the_least_population_that_is_allowed_fills_every_round(cohort, gap, most, rounds, random):
    clients = list(map(str, range(max(cohort * min(gap, rounds), -(-cohort * rounds // most)))))
    cohorts = Cohorts(None, PrivacySettings(clip=1, noise_multiplier=1, max_participations=most))
    last = Checkpoint(0, np.empty(0))
    for number in range(1, rounds + 1):
        random.shuffle(clients)
        chosen = cohorts.choose(
            clients, cohort, Task("train", number, 0, LocalSettings(), limits=Limits(most, gap)), 0, last
        )
        assert len(chosen) == cohort
        last = Checkpoint(number, last.weights, participation=cohorts.after(last, last, chosen))


@pytest.mark.parametrize(
    "more",
    [
        {},
        FLEET | {"round.over_select": 1.4},
        FLEET | {"fleet.dropout": 0.3, "round.min_clients": 1},
        FLEET | {"strategy": {"name": "fedbuff", "concurrency": 4}},
        FLEET | {"fleet.availability": 0.5, "fleet.period": 100, "privacy.min_separation": 4},
        {"changes": [{"round": 6, "back_to": 1}]},
    ],
    ids=["plain", "over-selection", "drop-outs", "fedbuff", "absences", "rollback"],
)
def test_no_client_passes_the_limits_and_epsilon_counts_on_them(simulate, more):
    simulate(LIMITED | more | {"rounds": 7})
    run, taken = simulate(LIMITED | more), defaultdict(list)
    for number in range(1, 13):
        for client in read_checkpoint(run.folder, number).cohort:
            taken[client].append(number)
    assert max(map(len, taken.values())) in (2, 3) and all(all(np.diff(own) >= 3) for own in taken.values())
    gap = run.experiment["privacy"]["min_separation"]
    expected = [gaussian_epsilon(min(3, 1 + at // gap) ** 0.5 / 2) for at in range(12)]
    assert [line["epsilon"] for line in run.metrics] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (
            {"privacy.min_separation": 5},
            "need 15 clients, and there are 14; lower privacy.min_separation to 4",
        ),
        ({"rounds": 15}, "need 15 clients, and there are 14; raise privacy.max_participations to 4"),
        ({"privacy.sampling": "poisson"}, "no accountant combines them"),
        ({"privacy.noise": "distributed"}, "needs secure_aggregation"),
        ({"privacy.noise": "correlated", "privacy.local_noise": True}, "are different mechanisms"),
        (
            {"privacy.noise": "correlated", "privacy.blt": {"decays": [1, 1], "scales": [0.6, 0.6]}},
            "at most 1",
        ),
        ({"privacy": {"min_separation": 2}}, "min_separation needs clip"),
    ],
)
def test_what_cannot_hold_is_refused_at_the_start(simulate, more, message):
    with pytest.raises(fedort.InputError, match=message):
        simulate(LIMITED | more)
