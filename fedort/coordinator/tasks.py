"""An experiment's settings, as a client is told them."""

from typing import Literal

from msgspec.structs import replace

from fedort.config.experiment import Experiment
from fedort.privacy.noise import LARGEST_DRAW
from fedort.rounds.messages import Checkpoint, Masking, Task
from fedort.strategies.aggregator import Aggregator


def make_task(
    experiment: Experiment,
    aggregator: Aggregator,
    last: Checkpoint,
    kind: Literal["train", "evaluate"],
    round_number: int,
    attempt: int,
) -> Task:
    local, privacy, strategy = experiment.local, experiment.privacy, aggregator.strategy
    if local.schedule:
        local = replace(local, lr=local.lr * local.schedule.at(round_number), schedule=None)
    clipping = aggregator.mechanism.clipping(last) if aggregator.mechanism else None
    reach = clipping.norm + LARGEST_DRAW * clipping.noise if clipping else privacy.range
    return Task(
        kind,
        round_number,
        experiment.seed,
        local,
        experiment.data.holdout,
        attempt,
        strategy.local_rule,
        strategy.weighted and not clipping,
        aggregator.split.personal_names,
        experiment.compression.upload.resolved(),
        clipping,
        Masking(reach, privacy.max_dropout, privacy.max_colluding) if privacy.secure_aggregation else None,
    )
