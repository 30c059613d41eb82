import io
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedort import DivergedError, Experiment
from fedort.aggregation.schedules import Synchronous
from fedort.coordinator.coordinator import Coordinator, RoundState
from fedort.coordinator.effects import Assign, Collect, Commit, Record, Retry, Revoke
from fedort.coordinator.events import (
    Arrived,
    Collected,
    CollectionFailed,
    Committed,
    Dropped,
    Invite,
    Readmitted,
    Received,
    Skip,
    Tick,
)
from fedort.coordinator.tasks import make_task
from fedort.core.manifest import Manifest
from fedort.rounds.messages import Checkpoint, Update
from fedort.rounds.personal import ParameterSplit
from fedort.strategies.aggregator import Aggregator
from fedort.strategies.channels import Channels
from fedort.strategies.named import make_strategy
from fedort.strategies.soundness import make_schedule

MANIFEST = Manifest.pack([("w", (1,), "weight"), ("mean", (1,), "statistic")])
CLIENTS = list("abcde")


def coordinator_for(cohort, population=5, **overrides):
    experiment = Experiment.from_dict({"rounds": 3, "model": {"name": "mlp"}})
    experiment = experiment.override(overrides | {"round.clients": cohort, "data.clients": population})
    strategy = make_strategy(experiment.strategy)
    channels = Channels(strategy, ParameterSplit(MANIFEST), experiment)
    return Coordinator(
        experiment,
        lambda _: make_schedule(strategy, experiment),
        Aggregator(channels, None, population, io.BytesIO),
        partial(make_task, experiment, channels, None),
        Checkpoint(0, np.zeros(2, np.float32)),
        stopwatch=lambda: 0.5,
    )


def send(coordinator, event):
    """Handle an event, and answer at once a Collect that is owed nothing, as the server does."""
    effects = coordinator.handle(event)
    return [*effects[:-1], *coordinator.handle(Collected())] if Collect({}) in effects else effects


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

    def __init__(self, coordinator, quorum):
        self.coordinator, self.quorum, self.now = coordinator, quorum, 0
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
                case Retry():
                    assert len(self.counted[-1]) < self.quorum
                    self.counted[-1] = {}
                case Commit(checkpoint):
                    assert not self.uncommitted and checkpoint.cohort == tuple(sorted(self.counted[-1]))
                    assert self.coordinator.checkpoint.round == checkpoint.round - 1
                    self.uncommitted = checkpoint
                    self.counted.append({})
                case Record():
                    assert not self.uncommitted
                    self.records.append(effect)

    def invite(self, available):
        self.take(send(self.coordinator, Invite(sorted(available), self.now)))

    def commit(self):
        if self.uncommitted:
            self.uncommitted = None
            self.take(send(self.coordinator, Committed(self.now)))

    def wait(self, seconds):
        self.now += seconds
        self.take(send(self.coordinator, Tick(self.now)))

    def answer(self, task, client, lost=False):
        if self.working.get(client) == task:
            if not lost and task.kind == "train" and self.coordinator.state is not RoundState.TRAINING:
                return  # held back, as a driver must
            del self.working[client]
            if not lost and task.kind == "train":
                self.counted[-1][client] = task
            elif not lost:
                self.scored.setdefault(task.round, []).append(client)
        coordinator = self.coordinator
        self.take(
            send(coordinator, Dropped(task, client, "lost"))
            if lost
            else send(coordinator, Received(task, work(task, client)))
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
        assert self.coordinator.state is RoundState.FINISHED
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
    for checkpoint, tasks in Driver(
        coordinator_for(cohort, round=pacing, data={"holdout": holdout}), quorum
    ).play(events):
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
        coordinator_for(cohort, strategy=strategy, data={"holdout": holdout}), cohort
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
    (assign,) = send(coordinator, Invite(CLIENTS, 10))
    for client in assign.clients:
        send(coordinator, Received(assign.task, work(assign.task, client, value)))
    (record,) = send(coordinator, Committed(13))
    return record


def test_a_round_waits_for_its_quorum_and_then_takes_late_comers():
    coordinator = coordinator_for(4, round={"min_clients": 3})
    assert send(coordinator, Invite(["a", "b"], 0)) == []
    assert sorted(send(coordinator, Invite(["a", "b", "e"], 0))[0].clients) == ["a", "b", "e"]
    assert send(coordinator, Invite(["a", "b", "c", "e"], 0))[0].clients == ("c",)
    assert send(coordinator, Invite(CLIENTS, 0)) == []


def test_over_selection_takes_the_first_and_revokes_the_rest():
    coordinator = coordinator_for(2, round={"over_select": 1.5})
    (assign,) = send(coordinator, Invite(CLIENTS, 0))
    first, straggler, second = assign.clients
    assert send(coordinator, Arrived(assign.task, first)) == []
    assert send(coordinator, Arrived(assign.task, second)) == [
        Revoke((straggler,), "goal"),
        Collect({first: assign.task, second: assign.task}),
    ]


def test_a_round_below_its_quorum_at_the_deadline_starts_again():
    coordinator = coordinator_for(3, round={"min_clients": 2, "deadline": 5})
    (first,) = send(coordinator, Invite(CLIENTS, 10))
    send(coordinator, Received(first.task, work(first.task, first.clients[0], 100)))
    assert send(coordinator, Tick(14.9)) == []
    assert send(coordinator, Tick(15)) == [
        Revoke(first.clients[1:], "deadline"),
        Retry(1, "fewer than 2 updates came by the deadline"),
    ]
    (second,) = send(coordinator, Invite(CLIENTS, 20))
    for client in second.clients[:2]:
        assert send(coordinator, Received(first.task, work(first.task, client, 100))) == []
        assert send(coordinator, Received(second.task, work(second.task, client, 1))) == []
    _, commit = send(coordinator, Tick(25))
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
        effects = send(coordinator, Received(evaluation.task, work(evaluation.task, client)))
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
    (assign,) = send(coordinator, Invite(["a"], 0))
    send(coordinator, Dropped(assign.task, "a", "failed"))
    assert send(coordinator, Invite(["a"], 0)) == []
    send(coordinator, Readmitted("a"))
    assert send(coordinator, Invite(["a"], 0)) == [assign]


def test_divergence_is_tolerated_in_a_minority():
    coordinator = coordinator_for(4, population=None)
    (assign,) = send(coordinator, Invite(CLIENTS[:4], 0))
    send(coordinator, Dropped(assign.task, "a", "diverged"))
    assert send(coordinator, Invite(CLIENTS, 0))[0].clients == ("e",)
    with pytest.raises(DivergedError, match=r"round 1: .* on client a, b\."):
        send(coordinator, Dropped(assign.task, "b", "diverged"))

    coordinator = coordinator_for(1)
    (assign,) = send(coordinator, Invite(["c"], 0))
    with pytest.raises(DivergedError, match=r"on client c\."):
        send(coordinator, Dropped(assign.task, "c", "diverged"))


def test_weights_that_overflow_are_never_committed():
    coordinator = coordinator_for(1)
    one_round(coordinator, value=3e38)
    with pytest.raises(DivergedError, match=r"round 2: .* on the server\. Round 1 is kept"):
        one_round(coordinator, value=3e38)
    assert coordinator.checkpoint.round == 1


def closed_round(coordinator, clients):
    (assign,) = send(coordinator, Invite(clients, 0))
    for client in assign.clients:
        send(coordinator, Arrived(assign.task, client))
    assert coordinator.state is RoundState.COLLECTING
    return assign.task


def test_a_collection_leaves_out_whoever_still_owes():
    coordinator = coordinator_for(3)
    task = closed_round(coordinator, ["a", "b", "c"])
    assert send(coordinator, Received(task, work(task, "b", 7))) == []
    (commit,) = coordinator.handle(Collected())
    assert commit.checkpoint.cohort == ("b",) and commit.checkpoint.weights.tolist() == [7, 7]


def test_after_a_failed_collection_the_client_that_failed_stays_out():
    coordinator = coordinator_for(2)
    task = closed_round(coordinator, ["a", "b"])
    send(coordinator, Dropped(task, "a", "failed"))
    revoke, retry = coordinator.handle(CollectionFailed("why"))
    assert sorted(revoke.clients) == ["a", "b"] and retry == Retry(1, "why")
    assert send(coordinator, Invite(["a", "b"], 0)) == []
    assert sorted(send(coordinator, Invite(["a", "b", "c"], 0))[0].clients) == ["b", "c"]


def test_another_schedule_lasts_until_its_round_is_skipped():
    coordinator = coordinator_for(4)
    (assign,) = coordinator.handle(Invite(["a", "b"], 0, schedule=Synchronous(2, 2, 2)))
    revoke, commit = coordinator.handle(Skip(("a", "b")))
    assert revoke == Revoke(assign.clients) and commit.checkpoint.excluded == ("a", "b")
    assert not commit.checkpoint.weights.any()
    send(coordinator, Committed(0))
    assert coordinator.checkpoint is commit.checkpoint and coordinator.open_seats == 4
