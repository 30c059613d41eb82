"""Builds the task that a client is sent from the experiment's settings."""

from collections.abc import Callable

from msgspec.structs import replace

from fedort.config.experiment import Experiment
from fedort.privacy.mechanism import Mechanism
from fedort.rounds.messages import Checkpoint, Task, TaskKind
from fedort.strategies.channels import Channels, traced_local

MakeTask = Callable[[Checkpoint, TaskKind, int, int], Task]  # the last four arguments of `make_task`


def make_task(
    experiment: Experiment,
    channels: Channels,
    mechanism: Mechanism | None,
    last: Checkpoint,
    kind: TaskKind,
    round_number: int,
    attempt: int,
) -> Task:
    """The task for one attempt at a round, with that round's learning rate and clipping norm."""
    local, strategy = traced_local(experiment).relative(), channels.strategy
    if local.schedule:
        local = replace(local, lr=local.lr * local.schedule.at(max(round_number, 1)), schedule=None)
    task = Task(
        kind,
        round_number,
        experiment.seed,
        local,
        experiment.data.holdout,
        attempt,
        strategy.local_rule,
        bool(strategy.weighted),
        channels.split.personal_names,
        experiment.compression.upload.resolved(),
        algorithm=channels.traced,
    )
    return mechanism.protect(task, last) if mechanism and kind == "train" else task
