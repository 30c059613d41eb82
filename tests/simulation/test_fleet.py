"""The virtual clock, against times worked out by hand. The clients hold 37, 11 and 60 examples."""

import statistics

import numpy as np
import pytest

import fedort
from fedort.config.settings import DataSettings, Distribution, Faulty, FleetSettings, LocalSettings
from fedort.rounds.messages import Task
from fedort.simulation.fleet import Fleet
from fedort.store.bundle import Bundle
from fedort.store.run import read_checkpoint
from tests.support import federation, papers
from tests.support.data import load_population
from tests.support.federation import assert_same_weights, untimed

SPEEDS = "client,speed\nada,37\nbob,22\ncyd,10\n"  # two epochs take 2, 1 and 12 seconds


@pytest.fixture
def traced(simulate, tmp_path):
    def run(trace, overrides=None):
        (tmp_path / "fleet.csv").write_text(trace)
        return simulate({"fleet.trace": "fleet.csv"} | (overrides or {}))

    return run


def course(run):
    return [
        (line["simulated_time"], " ".join(read_checkpoint(run.folder, line["round"]).cohort))
        for line in run.metrics
    ]


def test_a_round_lasts_as_long_as_its_slowest_client(simulate):
    run = simulate({"fleet": {"speed": 10, "download": 332, "upload": 83}, "data.holdout": 0.5})
    assert [line["simulated_seconds"] for line in run.metrics] == pytest.approx([1 + 2 * 30 / 10 + 4] * 3)


def test_a_deadline_leaves_the_straggler_out(traced):
    run = traced(SPEEDS, {"round.deadline": 5, "round.min_clients": 2})
    assert course(run) == [(5, "ada bob"), (10, "ada bob"), (15, "ada bob")]
    assert_same_weights(run.weights(), papers.Paper("fedavg").run([["ada", "bob"]] * 3)[-1], 1e-6)


def test_a_trace_s_format_can_be_stated(traced):
    run = traced("client;speed\nada;1,000\nbob;1,000\ncyd;1,000\n", {"fleet.decimal": "."})
    assert run.metrics[0]["simulated_seconds"] == pytest.approx(2 * 60 / 1000)  # cyd's two epochs


def test_over_selection_takes_the_quickest(traced):
    run = traced(SPEEDS, {"round.clients": 2, "round.over_select": 1.5})
    assert course(run) == [(2, "ada bob"), (4, "ada bob"), (6, "ada bob")]
    assert (run.metrics[0]["bytes_down"], run.metrics[0]["bytes_up"]) == (3 * 332, 2 * 332)


def test_rounds_wait_for_those_who_are_away_and_lose_those_who_leave(traced):
    trace = (
        "client,speed,online_from,online_until\nada,37,,\nbob,22,,\ncyd,10,20,40\ncyd,,35,50\ncyd,,80,100\n"
    )
    # The third round starts at 44 and loses cyd at 50, who starts again at 80.
    assert [time for time, _ in course(traced(trace))] == [32, 44, 92]


@pytest.mark.parametrize(
    ("trace", "overrides", "message"),
    [
        (SPEEDS, {"round.deadline": 5}, "missed its quorum of 3 [0-9]+ times"),
        ("dropout\n1\n0\n", {}, "keeps losing clients"),
        ("online_from,online_until\n0,5\n5,10\n", {}, "never has its quorum of 3 clients online"),
        ("availability\n0\n", {}, "never has its quorum"),
        ("client,speed\nada,1\n", {}, "no row is for client bob, cyd"),
        ("sped\n1\n", {}, "did you mean speed"),
        ("speed\n1\n0\n", {}, "row 3, column speed: 0 is not above 0"),
        ("device,speed\na,1\na,2\n", {}, "gives a another speed"),
        ("online_from,online_until\n5,3\n", {}, "row 2, column online_until"),
    ],
)
def test_a_hopeless_fleet_or_a_bad_trace_is_refused(traced, trace, overrides, message):
    with pytest.raises(fedort.InputError, match=message):
        traced(trace, overrides)


def test_traits_follow_their_distributions(small_bundle):
    signature = Bundle.open(small_bundle).signature
    population = load_population(
        DataSettings(clients=1000), signature, 0, lambda _: federation.examples(1, 0)
    )
    task = Task("train", 1, 0, LocalSettings())

    def outcomes(**traits):
        fleet = Fleet(FleetSettings(**traits), population, seed=0)
        return np.array(
            [fleet.outcome(c, task, (1, 1), 0, serial) for serial, c in enumerate(population.clients)]
        ).T

    seconds = outcomes(download=Distribution(values=(1, 0.1), shares=(0.8, 0.2)))[0]
    assert ((seconds == 1).sum(), (seconds == 10).sum()) == (800, 200)
    logs = np.log(1 / outcomes(upload=Distribution(median=20, sigma=0.5))[0])
    assert (logs.mean(), logs.std()) == pytest.approx((np.log(20), 0.5), abs=0.01)
    rates = 1 / outcomes(upload=Distribution(low=2, high=6))[0]
    assert statistics.quantiles(rates) == pytest.approx([3, 4, 5], abs=0.01)
    seconds, lost = outcomes(upload=Distribution(median=1), dropout=Distribution(median=0.3))
    assert (lost.mean(), seconds[lost == 1].mean()) == pytest.approx((0.3, 0.5), abs=0.05)

    fleet = Fleet(
        FleetSettings(availability=Distribution(median=0.25), faulty=Faulty(kind="noise")), population, 0
    )
    assert {sum(fleet.is_online(c, now) for c in population.clients) for now in (0, 5e4, 1e6)} <= {
        249,
        250,
        251,
    }
    assert sum(map(fleet.is_faulty, population.clients)) == 200


@pytest.mark.parametrize("name", ["fedavg", "fednova"])
def test_noise_has_its_scale(simulate, name):
    faulty = {"kind": "noise", "fraction": 1, "scale": 2}
    run = simulate(
        {"rounds": 1, "fleet.faulty": faulty, "strategy.name": name, "local.lr": 0, "local.steps": 9}
    )
    moved = papers.flat(run.weights()) - papers.flat(run.weights(0))
    assert np.std(moved) == pytest.approx(2 * np.linalg.norm([37, 11, 60]) / 108, rel=0.2)


ROUGH = {"data.train": "pooled.npz", "data.clients": 60, "data.partition": "quantity", "round.clients": 20}
ROUGH |= {"data.holdout": 0.2, "keep_rounds": 1}
ROUGH |= {"fleet": {"speed": {"median": 5, "sigma": 1}, "dropout": 0.2, "availability": 0.8, "period": 100}}


@pytest.mark.parametrize(
    "overrides",
    [
        {"strategy": {"name": "fedbuff", "personal": "b2", "max_staleness": 3}},
        {"strategy.name": "scaffold", "round.min_clients": 15, "round.deadline": 2, "round.over_select": 1.3},
        {"strategy": {"name": "trimmed-mean"}, "fleet.faulty": "noise"},
    ],
    ids=["fedbuff", "scaffold", "trimmed-mean"],
)
def test_neither_workers_nor_a_crash_change_a_bit(simulate, overrides):
    def crash(round):
        if round.number == 3:  # committed, and not yet recorded
            raise KeyboardInterrupt

    overrides = ROUGH | overrides | {"rounds": 6}
    straight = simulate(overrides, "straight")
    with pytest.raises(KeyboardInterrupt):
        simulate(overrides, workers=2, callbacks=[crash])
    resumed = simulate(overrides, workers=2)
    assert_same_weights(resumed.weights(), straight.weights())
    assert untimed(resumed.metrics) == untimed(straight.metrics)


def test_waiting_for_a_rarely_online_fleet_looks_at_each_client_a_few_times(simulate, monkeypatch):
    looks, span = [], Fleet._online_span
    monkeypatch.setattr(Fleet, "_online_span", lambda *arguments: looks.append(1) or span(*arguments))
    overrides = {"data.clients": 2000, "round.clients": 200, "fleet.availability": 0.05}
    with pytest.raises(fedort.InputError, match="never has its quorum of 200"):
        simulate(overrides, data=lambda client: federation.examples(2, client))
    assert len(looks) < 10 * 2000
