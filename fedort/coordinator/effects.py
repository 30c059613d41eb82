"""The effects that `Coordinator.handle` returns, for the driver to carry out in order."""

from dataclasses import dataclass

from fedort.rounds.messages import Checkpoint, Metrics, Task


@dataclass(frozen=True)
class Assign:
    """Give these clients the task, with the weights of `Coordinator.checkpoint`."""

    task: Task
    clients: tuple[str, ...]


@dataclass(frozen=True)
class Revoke:
    """Cancel these clients' tasks, which can no longer count."""

    clients: tuple[str, ...]


@dataclass(frozen=True)
class Retry:
    """The round is starting again. `attempt` counts from 0, so it is also the number of failed attempts."""

    attempt: int
    reason: str


@dataclass(frozen=True)
class Collect:
    """The cohort is settled. Deliver the updates that are still `owed`, and then send `Collected`."""

    owed: dict[str, Task]


@dataclass(frozen=True)
class Commit:
    """Write this checkpoint as it is, and then send `Committed`. No client may see its weights before."""

    checkpoint: Checkpoint


@dataclass(frozen=True)
class Record:
    """The round is over: score it on the test set if `evaluate` is set, and write its metrics."""

    checkpoint: Checkpoint
    evaluate: bool
    scores: Metrics  # on the clients' held-out data


Effect = Assign | Revoke | Retry | Collect | Commit | Record
