"""What `privacy.secure_aggregation` rules out at start-up, and what it adds to each task."""

from collections.abc import Iterator

from msgspec.structs import replace

from fedort.config.experiment import Experiment
from fedort.privacy.noise import LARGEST_DRAW
from fedort.rounds.messages import Masking, Task
from fedort.rounds.scores import SPREAD
from fedort.strategies import Strategy
from fedort.strategies.protection import refuse


def check_settings(strategy: Strategy, experiment: Experiment) -> None:
    """Refuse whatever would reveal a single client's update, or cannot work on a sum."""
    if experiment.privacy.secure_aggregation:
        refuse("secure aggregation", _conflicts(strategy, experiment))
        if experiment.privacy.sampling == "poisson":
            conflict = "secure aggregation: the draw may be of one client, whose update would be the sum"
            refuse('privacy.sampling = "poisson"', [conflict])


def amend_task(task: Task, experiment: Experiment) -> Task:
    """The task with its masking parameters, if the experiment uses secure aggregation."""
    privacy, clipping = experiment.privacy, task.clipping
    if not privacy.secure_aggregation:
        return task
    reach = clipping.norm + LARGEST_DRAW * clipping.noise if clipping else privacy.range
    return replace(task, masking=Masking(reach, privacy.max_dropout, privacy.max_colluding))


def _conflicts(strategy: Strategy, experiment: Experiment) -> Iterator[str]:
    evaluation = experiment.evaluation
    if evaluation.by_client or "/" in (experiment.stopping.metric or ""):
        yield "evaluation.by_client, which shows each client's scores"
    if (experiment.stopping.metric or "").endswith(SPREAD):
        yield f"stopping on {experiment.stopping.metric}, which needs each client's score"
    if isinstance(evaluation.unseen_clients, tuple) and len(evaluation.unseen_clients) == 1:
        yield "a single client in evaluation.unseen_clients, whose scores would be the sum"
    if strategy.reducer:
        yield "a reducer such as the median, which reads each client's update"
    if strategy.buffered:
        yield "FedBuff, which weighs each update by its own staleness"
    if experiment.compression.upload.kind != "none":
        yield "compression.upload: a masked vector is uniform noise, and each client's scales would show"
    rounds = experiment.round
    if (rounds.min_clients or rounds.clients or experiment.data.clients) == 1:
        yield "a round of one client, whose update would be the sum"
