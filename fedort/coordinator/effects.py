"""The effects that `Coordinator.handle` returns, for the driver to carry out in order."""

from typing import Literal

import msgspec

from fedort.rounds.messages import Checkpoint, Metrics, Task, Update


class Effect(msgspec.Struct, frozen=True):
    """Something that the coordinator asks of its driver."""


class Assign(Effect, frozen=True):
    """Give these clients the task, with the weights of `Coordinator.checkpoint`."""

    task: Task
    clients: tuple[str, ...]


class Revoke(Effect, frozen=True):
    """Cancel these clients' tasks, which can no longer count.

    `missed` says what they were too late for, if that is the reason.
    """

    clients: tuple[str, ...]
    missed: Literal["deadline", "goal"] | None = None


class Retry(Effect, frozen=True):
    """The round is starting again. `attempt` counts from 0, so it is also the number of failed attempts."""

    attempt: int
    reason: str


class Collect(Effect, frozen=True):
    """The cohort is settled. Deliver the updates that are still `owed`, and then send `Collected`."""

    owed: dict[str, Task]


class Commit(Effect, frozen=True):
    """Write this checkpoint as it is, and then send `Committed`. No client may see its weights before."""

    checkpoint: Checkpoint


class Record(Effect, frozen=True):
    """The round is over: score it on the test set if `evaluate` is set, and write its metrics."""

    checkpoint: Checkpoint
    evaluate: bool
    scores: Metrics  # on the clients' own data
    doubt: str | None = None  # why the accuracy on it means little


class Measured(Effect, frozen=True):
    """The answer to `Measure`: the clients' sums together."""

    total: Update


class Unanswered(Effect, frozen=True):
    """A survey has failed, and its round goes without those scores."""

    task: Task
    reason: str
