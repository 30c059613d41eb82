"""Flower's simulated client. It is a separate module so that each actor keeps its model and data loaded."""

import torch
from flwr.app import ArrayRecord, Context, Message
from flwr.clientapp import ClientApp

from benchmarks.speed.contenders.flower_rounds import reply
from benchmarks.speed.contenders.pytorch import job, network, shares, train_epoch

client, net, shards = ClientApp(), network(), shares("train", job.clients)


@client.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(job.threads)
    x, y = shards[context.node_config["partition-id"]]
    net.load_state_dict(message.content["arrays"].to_torch_state_dict())
    train_epoch(net, x, y)
    return reply(message, ArrayRecord(net.state_dict()), len(y))
