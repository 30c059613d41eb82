"""What the coordinator asks of its driver."""

from dataclasses import dataclass

from fedort.rounds.messages import Checkpoint, Metrics, Task


@dataclass(frozen=True)
class Assign:
    """Have these clients do the task, from the weights of `Coordinator.checkpoint`."""

    task: Task
    clients: tuple[str, ...]


@dataclass(frozen=True)
class Revoke:
    """These clients' tasks can no longer count."""

    clients: tuple[str, ...]


@dataclass(frozen=True)
class Commit:
    """Make this durable, then call `committed`. Nobody sees the weights before that."""

    checkpoint: Checkpoint
    tasks: dict[str, Task]  # what each client of the cohort did


@dataclass(frozen=True)
class Record:
    """The round is over: evaluate it centrally if asked to, and write its metrics."""

    checkpoint: Checkpoint
    evaluate: bool
    scores: Metrics  # on the clients' held-out data


Order = Assign | Revoke  # for clients
Effect = Order | Commit | Record
