import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedort import DivergedError, Experiment
from fedort.coordinator.coordinator import Coordinator
from fedort.coordinator.effects import Assign, Commit, Record, Revoke
from fedort.core.manifest import Manifest
from fedort.rounds.messages import Checkpoint, Update
from fedort.rounds.personal import ParameterSplit
from fedort.strategies.aggregator import Aggregator
from fedort.strategies.named import make_strategy
from fedort.strategies.soundness import plan

MANIFEST = Manifest.pack([("w", (1,), "weight"), ("mean", (1,), "statistic")])
CLIENTS = list("abcde")


def coordinator_for(cohort, population=5, **overrides):
    experiment = Experiment.from_dict({"rounds": 3, "model": {"name": "mlp"}})
    experiment = experiment.override(overrides | {"round.clients": cohort, "data.clients": population})
    strategy = make_strategy(experiment.strategy)
    aggregator = Aggregator(strategy, ParameterSplit(MANIFEST), experiment, io.BytesIO)
    return Coordinator(
        experiment, aggregator, plan(strategy, experiment), Checkpoint(0, np.zeros(2, np.float32))
    )


def size_of(client):
    return CLIENTS.index(client) + 1


def work(task, client, value=None):
    size = size_of(client)
    if task.kind == "evaluate":
        return Update((client,), {"examples": size, "loss": size, "correct": 1, "labels": size})
    vector = np.full(2, size * task.round if value is None else value, np.float32)
    scalars = task.counts(size) | {"loss": 0, "bytes_up": 8}
    return Update((client,), scalars, {"delta": vector}, scalars["weight"])


class Driver:
    """Keeps its own account of who owes what, to check the coordinator's against."""

    def __init__(self, coordinator):
        self.coordinator, self.now = coordinator, 0
        self.issued, self.working, self.records = [], {}, []
        self.counted, self.scored = [{}], {}
        self.uncommitted = None

    def take(self, effects):
        for effect in effects:
            match effect:
                case Assign(task, clients):
                    assert not self.uncommitted and task.version == self.coordinator.checkpoint.round
                    assert self.working.keys().isdisjoint(clients) and self.counted[-1].keys().isdisjoint(
                        clients
                    )
                    self.issued += [(task, client) for client in clients]
                    self.working |= dict.fromkeys(clients, task)
                case Revoke(clients):
                    for client in clients:
                        del self.working[client]
                case Commit(checkpoint, tasks):
                    assert not self.uncommitted and tasks == self.counted[-1]
                    assert self.coordinator.checkpoint.round == checkpoint.round - 1
                    self.uncommitted = checkpoint
                    self.counted.append({})
                case Record():
                    assert not self.uncommitted
                    self.records.append(effect)

    def invite(self, available):
        self.take(self.coordinator.invite(sorted(available), self.now))

    def commit(self):
        if checkpoint := self.uncommitted:
            self.uncommitted = None
            self.take(self.coordinator.committed(checkpoint, self.now))

    def wait(self, seconds):
        self.now += seconds
        attempt, effects = self.coordinator.attempt, self.coordinator.tick(self.now)
        if self.coordinator.attempt > attempt:
            assert len(self.counted[-1]) < self.coordinator.schedule.quorum
            self.counted[-1] = {}
        self.take(effects)

    def answer(self, task, client, lost=False):
        if self.working.get(client) == task:
            if not lost and task.kind == "train" and not self.coordinator.is_training:
                return  # held back, as a driver must
            del self.working[client]
            if not lost and task.kind == "train":
                self.counted[-1][client] = task
            elif not lost:
                self.scored.setdefault(task.round, []).append(client)
        coordinator = self.coordinator
        self.take(
            coordinator.release(task, client, "lost")
            if lost
            else coordinator.receive(task, work(task, client))
        )

    def play(self, events):
        for kind, detail in events:
            if kind in ("invite", "wait"):
                getattr(self, kind)(detail)
            elif kind == "commit":
                self.commit()
            elif self.issued:  # any recent task, so that many answers are repeated or late
                self.answer(*self.issued[-1 - detail % len(self.issued)], lost=kind == "lose")
        for _ in range(40):  # once the clients behave, the run must end
            self.invite(CLIENTS)
            for client, task in list(self.working.items()):
                self.answer(task, client)
            self.commit()
        assert self.coordinator.finished
        assert [record.checkpoint.round for record in self.records] == [1, 2, 3]
        for record, tasks in zip(self.records, self.counted, strict=False):
            assert record.checkpoint.cohort == tuple(sorted(tasks))
            assert record.checkpoint.metrics["clients"] == len(tasks)
            scored = self.scored.get(record.checkpoint.round, [])
            assert record.scores.get("holdout_examples", 0) == sum(map(size_of, scored))
            yield record.checkpoint, tasks


EVENTS = st.lists(
    st.one_of(
        st.tuples(st.just("invite"), st.sets(st.sampled_from(CLIENTS), min_size=2)),
        st.tuples(
            st.sampled_from(["report", "report", "report", "lose", "commit", "wait"]), st.integers(0, 7)
        ),
    ),
    min_size=20,
    max_size=80,
)
HOLDOUTS = st.sampled_from([0, 0.5])


@given(
    st.integers(1, 4),
    st.integers(0, 3),
    st.sampled_from([1, 1.5]),
    st.sampled_from([None, 6]),
    HOLDOUTS,
    EVENTS,
)
def test_whatever_the_order_a_round_counts_each_update_once(
    cohort, spare, over_select, deadline, holdout, events
):
    quorum = max(1, cohort - spare)
    pacing = {"min_clients": quorum, "over_select": over_select, "deadline": deadline}
    expected = 0
    for checkpoint, tasks in Driver(coordinator_for(cohort, round=pacing, data={"holdout": holdout})).play(
        events
    ):
        assert quorum <= len(tasks) <= cohort
        assert {task.round for task in tasks.values()} == {checkpoint.round}
        assert len(set(tasks.values())) == 1  # of one attempt
        sizes = [size_of(client) for client in tasks]
        mean = checkpoint.round * np.average(sizes, weights=sizes)
        expected += mean
        np.testing.assert_allclose(checkpoint.weights, [expected, mean], rtol=1e-6)


@given(st.integers(1, 3), st.integers(1, 5), st.sampled_from([None, 0, 1]), HOLDOUTS, EVENTS)
def test_whatever_the_order_a_buffer_discounts_by_staleness(
    cohort, concurrency, max_staleness, holdout, events
):
    strategy = {"name": "fedbuff", "concurrency": concurrency, "max_staleness": max_staleness}
    expected = 0
    for checkpoint, tasks in Driver(
        coordinator_for(cohort, strategy=strategy, data={"holdout": holdout})
    ).play(events):
        staleness = np.array([checkpoint.round - task.round for task in tasks.values()])
        assert len(tasks) == cohort and staleness.max() <= (
            math.inf if max_staleness is None else max_staleness
        )
        values, discounts = [size_of(c) * task.round for c, task in tasks.items()], (1 + staleness) ** -0.5
        expected += discounts @ values / cohort
        np.testing.assert_allclose(
            checkpoint.weights, [expected, np.average(values, weights=discounts)], rtol=1e-6
        )


def one_round(coordinator, value=1):
    (assign,) = coordinator.invite(CLIENTS, 10)
    for client in assign.clients:
        effects = coordinator.receive(assign.task, work(assign.task, client, value))
    (record,) = coordinator.committed(effects[-1].checkpoint, 13)
    return record


def test_a_round_waits_for_its_quorum_and_then_takes_late_comers():
    coordinator = coordinator_for(4, round={"min_clients": 3})
    assert coordinator.invite(["a", "b"], 0) == []
    assert sorted(coordinator.invite(["a", "b", "e"], 0)[0].clients) == ["a", "b", "e"]
    assert coordinator.invite(["a", "b", "c", "e"], 0)[0].clients == ("c",)
    assert coordinator.invite(CLIENTS, 0) == []


def test_over_selection_takes_the_first_and_revokes_the_rest():
    coordinator = coordinator_for(2, round={"over_select": 1.5})
    (assign,) = coordinator.invite(CLIENTS, 0)
    first, straggler, second = assign.clients
    assert coordinator.arrive(assign.task, first) == []
    assert coordinator.arrive(assign.task, second) == [Revoke((straggler,))]
    assert coordinator.owed.keys() == {first, second}


def test_a_round_below_its_quorum_at_the_deadline_starts_again():
    coordinator = coordinator_for(3, round={"min_clients": 2, "deadline": 5})
    (first,) = coordinator.invite(CLIENTS, 10)
    coordinator.receive(first.task, work(first.task, first.clients[0], 100))
    assert coordinator.tick(14.9) == []
    assert coordinator.tick(15) == [Revoke(first.clients[1:])]
    (second,) = coordinator.invite(CLIENTS, 20)
    for client in second.clients[:2]:
        assert coordinator.receive(first.task, work(first.task, client, 100)) == []
        assert coordinator.receive(second.task, work(second.task, client, 1)) == []
    _, commit = coordinator.tick(25)
    assert commit.checkpoint.weights.tolist() == [1, 1]
    assert (commit.checkpoint.metrics["attempts"], commit.checkpoint.metrics["bytes_down"]) == (2, 6 * 8)


def test_the_last_round_is_always_evaluated():
    coordinator = coordinator_for(1, rounds=5, eval_every=2)
    assert [one_round(coordinator).evaluate for _ in range(5)] == [False, True, False, True, True]


@pytest.mark.parametrize("name", ["fedavg", "fedavgm", "median"])
def test_statistics_bypass_the_server_rule(name):
    record = one_round(coordinator_for(2, strategy={"name": name, "server_lr": 0.25}))
    assert record.checkpoint.weights.tolist() == [0.25, 1]


def test_the_spread_of_accuracy_over_clients():
    coordinator = coordinator_for(5, data={"holdout": 0.5})
    evaluation = one_round(coordinator)
    for client in CLIENTS:
        effects = coordinator.receive(evaluation.task, work(evaluation.task, client))
    accuracies = [1 / 5, 1 / 4, 1 / 3, 1 / 2, 1]
    expected = {
        "": 5 / 15,
        "_min": 0.2,
        "_p10": 0.22,
        "_median": 1 / 3,
        "_p90": 0.8,
        "_max": 1,
        "_std": np.std(accuracies),
    }
    assert {key: effects[0].scores[f"holdout_accuracy{key}"] for key in expected} == pytest.approx(expected)


def test_a_client_that_failed_sits_the_round_out_unless_readmitted():
    coordinator = coordinator_for(1)
    (assign,) = coordinator.invite(["a"], 0)
    coordinator.release(assign.task, "a", "failed")
    assert coordinator.invite(["a"], 0) == []
    coordinator.readmit("a")
    assert coordinator.invite(["a"], 0) == [assign]


def test_divergence_is_tolerated_in_a_minority():
    coordinator = coordinator_for(4, population=None)
    (assign,) = coordinator.invite(CLIENTS[:4], 0)
    coordinator.release(assign.task, "a", "diverged")
    assert coordinator.invite(CLIENTS, 0)[0].clients == ("e",)
    with pytest.raises(DivergedError, match=r"round 1: .* on client a, b\."):
        coordinator.release(assign.task, "b", "diverged")

    coordinator = coordinator_for(1)
    (assign,) = coordinator.invite(["c"], 0)
    with pytest.raises(DivergedError, match=r"on client c\."):
        coordinator.release(assign.task, "c", "diverged")


def test_weights_that_overflow_are_never_committed():
    coordinator = coordinator_for(1)
    one_round(coordinator, value=3e38)
    with pytest.raises(DivergedError, match=r"round 2: .* on the server\. Round 1 is kept"):
        one_round(coordinator, value=3e38)
    assert coordinator.checkpoint.round == 1
