"""An ordinary PyTorch client. Its parameters and metrics have the same names as fedort's."""

from collections import OrderedDict

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import nn
from torch.nn.functional import cross_entropy

from spirals.data import spirals

TRAINING, HELD_OUT = slice(400), slice(400, None)

app = ClientApp()


def load(message: Message, context: Context, rows: slice) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    layers = OrderedDict(
        fc1=nn.Linear(2, 200),
        relu1=nn.ReLU(),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(),
        fc3=nn.Linear(200, 3),
    )
    model = nn.Sequential(layers)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    points, arms = spirals(context.node_config["partition-id"])
    return model, torch.from_numpy(points[rows]), torch.from_numpy(arms[rows])


@app.train()
def train(message: Message, context: Context) -> Message:
    model, points, arms = load(message, context, TRAINING)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), []
    for _ in range(10):
        for batch in torch.randperm(len(arms)).split(32):
            optimizer.zero_grad()
            (loss := cross_entropy(model(points[batch]), arms[batch])).backward()
            optimizer.step()
            losses.append(loss.item())
    metrics = MetricRecord({"num-examples": len(arms), "train_loss": sum(losses) / len(losses)})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, points, arms = load(message, context, HELD_OUT)
    scores = model(points).detach()
    loss, accuracy = cross_entropy(scores, arms).item(), (scores.argmax(1) == arms).float().mean().item()
    metrics = MetricRecord({"num-examples": len(arms), "eval_loss": loss, "eval_acc": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
