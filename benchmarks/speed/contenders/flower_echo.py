"""A Flower app for the SuperLink, whose clients send the model back untrained."""

import numpy as np
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from benchmarks.speed.contenders.flower_rounds import reply, run_rounds
from benchmarks.speed.contenders.job import Job

server, client = ServerApp(), ClientApp()


def layers(job: Job) -> list[np.ndarray]:
    """The model's arrays. Each is different, because the SuperLink stores and sends equal arrays once."""
    random = np.random.default_rng(0)
    return [random.random(250_000, np.float32) for _ in range(job.megabytes)]


@server.main()
def main(grid: Grid, _: Context) -> None:
    job = Job.given()
    run_rounds(job, grid, ArrayRecord(layers(job)), lambda _: None)


@client.train()
def train(message: Message, context: Context) -> Message:
    """Change one value of each layer, since the SuperLink would not transfer an unchanged array."""
    arrays = message.content["arrays"].to_numpy_ndarrays()
    for array in arrays:
        array[0] += np.random.default_rng(context.node_id).random()
    return reply(message, ArrayRecord(arrays), 1)
