"""Write moon_results.npz: MOON as its paper states it, in PyTorch, which the tests themselves do not need.

Run it from the checkout's root, with `python -m tests.references.make_moon_results`.
"""

from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

from tests.support import federation, papers

MU, TEMPERATURE, ROUNDS = 2.0, 0.5, 4


def forward(w, x):
    z = torch.relu(x @ w["w1"] + w["b1"])
    return z, z @ w["w2"] + w["b2"]


def train(client, number, received, previous):
    w = {name: value.clone().requires_grad_() for name, value in received.items()}
    optimizer = torch.optim.SGD(w.values(), papers.LR, momentum=0.5)
    for x, y in papers.batches(client, number):
        x, y = torch.tensor(x, dtype=torch.float64), torch.tensor(y)
        z, logits = forward(w, x)
        similarities = [F.cosine_similarity(z, forward(other, x)[0]) for other in (received, previous)]
        contrast = F.cross_entropy(torch.stack(similarities, 1) / TEMPERATURE, torch.zeros_like(y))
        optimizer.zero_grad()
        (F.cross_entropy(logits, y) + MU * contrast).backward()
        optimizer.step()
    return {name: value.detach() for name, value in w.items()}


model = {
    name: torch.tensor(value, dtype=torch.float64) for name, value in federation.initial_weights().items()
}
local, history, total = {}, [], sum(papers.SIZES.values())
for number in range(1, ROUNDS + 1):
    local = {client: train(client, number, model, local.get(client, model)) for client in papers.SIZES}
    model = {name: sum(local[c][name] * size / total for c, size in papers.SIZES.items()) for name in model}
    history.append(papers.flat({name: value.numpy() for name, value in model.items()}))
np.savez(Path(__file__).with_name("moon_results.npz"), weights=history)
