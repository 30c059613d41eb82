"""FedAvg through Flower's Message API, which its simulation and its SuperLink share."""

from collections.abc import Callable, Iterable

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from benchmarks.speed.contenders.job import Job


class StrictFedAvg(FedAvg):
    """FedAvg that stops if a client fails. Flower would carry on, and its rounds would look too short."""

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        replies = list(replies)
        errors = [message.error.reason for message in replies if message.has_error()]
        assert not errors and len(replies) == self.min_train_nodes, (len(replies), errors[:1])
        return super().aggregate_train(server_round, replies)


def run_rounds(
    job: Job, grid: Grid, first: ArrayRecord, score: Callable[[ArrayRecord], float | None]
) -> None:
    def end_round(number: int, arrays: ArrayRecord) -> None:
        if number:
            job.announce(number, score(arrays) if job.evaluates(number) else None)

    strategy = StrictFedAvg(
        fraction_train=job.seats / job.clients,
        fraction_evaluate=0.0,
        min_train_nodes=job.seats,
        min_available_nodes=job.clients,
    )
    strategy.start(grid, first, num_rounds=job.rounds, evaluate_fn=end_round)


def reply(message: Message, arrays: ArrayRecord, examples: int) -> Message:
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": examples})})
    return Message(content, reply_to=message)
