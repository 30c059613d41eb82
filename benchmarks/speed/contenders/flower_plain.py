"""Flower's simulation as its quickstart writes it: each task builds the model and reads its data."""

import torch
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp

from benchmarks.speed.contenders.flower_rounds import reply
from benchmarks.speed.contenders.pytorch import job, layers, train_epoch

client = ClientApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(job.threads)
    (net := layers()).load_state_dict(message.content["arrays"].to_torch_state_dict())
    x, y = map(torch.tensor, job.share(context.node_config["partition-id"]))
    train_epoch(net, x, y)
    return reply(message, ArrayRecord(net.state_dict()), len(y))
