"""Write pytorch_results.npz. It needs PyTorch, which the tests themselves do not."""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

torch.manual_seed(0)
shapes = {"fc1.weight": (5, 4), "fc1.bias": (5,), "fc2.weight": (3, 5), "fc2.bias": (3,)}
start = {name: 0.7 * torch.randn(shape) for name, shape in shapes.items()}
x, values = 2 * torch.randn(8, 4), torch.rand(8, 3)
labels, gappy = torch.tensor([0, 1, 2, 2, 1, 0, 2, 2]), torch.tensor([0, -100, 2, 2, -100, 0, 1, 2])
class_weights = torch.tensor([0.5, 2.0, 1.25])

LOSSES = {
    "cross-entropy": lambda y: F.cross_entropy(y, labels),
    "class-weights": lambda y: F.cross_entropy(y, labels, class_weights),
    "smoothing": lambda y: F.cross_entropy(y, labels, label_smoothing=0.2),
    "ignore-index": lambda y: F.cross_entropy(y, gappy),
    "all-three": lambda y: F.cross_entropy(y, gappy, class_weights, label_smoothing=0.2),
    "mse": lambda y: F.mse_loss(y, values),
    "l1": lambda y: F.l1_loss(y, values),
    "huber": lambda y: F.huber_loss(y, values, delta=0.6),
    "bce": lambda y: F.binary_cross_entropy_with_logits(y, values),
    "focal": lambda y: focal(y),
    "pinball": lambda y: torch.maximum(0.8 * (values - y), -0.2 * (values - y)).mean(),
    "sum": lambda y: 0.3 * F.cross_entropy(y, labels) + 2 * F.mse_loss(y, values),
}
OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "decay": lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.05),
    "momentum-and-decay": lambda p: torch.optim.SGD(p, 0.1, momentum=0.8, weight_decay=0.05),
    "adamw": lambda p: torch.optim.AdamW(p, 0.02),
    "adamw-tuned": lambda p: torch.optim.AdamW(p, 0.02, (0.7, 0.9), eps=1e-3, weight_decay=0.3),
    "adam": lambda p: torch.optim.Adam(p, 0.02, weight_decay=0.1),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.8, weight_decay=0.05, nesterov=True),
    "clipped": lambda p: clipping(torch.optim.SGD(p, 0.1, momentum=0.5, weight_decay=0.05), p, 0.7),
    "groups": lambda p: torch.optim.AdamW(
        [
            {"params": [p[0]]},
            {"params": [p[1]], "weight_decay": 0},
            {"params": [p[2]], "lr": 0.05},
            {"params": [p[3]], "lr": 0.05, "weight_decay": 0},
        ],
        0.02,
        weight_decay=0.3,
    ),
}


def clipping(optimizer, parameters, norm):
    optimizer.register_step_pre_hook(lambda *_: torch.nn.utils.clip_grad_norm_(parameters, norm) and None)
    return optimizer


def focal(y):
    losses = F.cross_entropy(y, labels, reduction="none")
    return ((1 - torch.exp(-losses)) ** 1.5 * losses).mean()


def train(loss, optimizer):
    """The first loss, and the flat weights after ten full-batch steps."""
    w1, b1, w2, b2 = parameters = [tensor.clone().requires_grad_() for tensor in start.values()]
    optimizer, losses = optimizer(parameters), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(loss(F.linear(torch.tanh(F.linear(x, w1, b1)), w2, b2)))
        losses[-1].backward()
        optimizer.step()
    return losses[0].detach(), torch.cat([parameter.detach().ravel() for parameter in parameters])


results = start | {"x": x, "values": values, "labels": labels, "gappy": gappy}
for name, loss in LOSSES.items():
    results[f"loss/{name}/first"], results[f"loss/{name}"] = train(loss, OPTIMIZERS["sgd"])
for name, optimizer in OPTIMIZERS.items():
    results[f"optimizer/{name}"] = train(LOSSES["cross-entropy"], optimizer)[1]
np.savez(Path(__file__).with_name("pytorch_results.npz"), **{k: v.numpy() for k, v in results.items()})
