"""Write privacy_results.npz, from Opacus 1.6 and jax-privacy 2.0, which the tests themselves do not need.

Run it from the checkout's root, with `python tests/references/make_privacy_results.py`.
"""

import io
from pathlib import Path

import jax
import numpy as np
import opacus
import torch
from jax_privacy.matrix_factorization import buffered_toeplitz, toeplitz
from torch import nn

jax.config.update("jax_enable_x64", True)
results = {}

# Rounds, separation and participations.
results["limits"] = [(100, 20, 5), (100, 10, 10), (37, 5, 3), (2000, 400, 5), (50, 1, 50)]
results["decays"], results["scales"] = [0.99, 0.7, 0.2], [0.1, 0.25, 0.3]
blt = buffered_toeplitz.BufferedToeplitz.build(results["decays"], results["scales"])


def judged(blt, rounds, separation, most):
    column = blt.toeplitz_coefs(rounds)
    squared = toeplitz.minsep_sensitivity_squared(column, separation, most, rounds)
    return np.sqrt([squared, toeplitz.per_query_error(strategy_coef=column, n=rounds).mean()])


results["sensitivity_and_error"] = [judged(blt, *limits) for limits in results["limits"]]
results["least_error"] = [
    judged(buffered_toeplitz.optimize(n=n, min_sep=b, max_participations=k, error="mean"), n, b, k).prod()
    for n, b, k in results["limits"][:4]
]
results["draws"] = np.random.default_rng(0).normal(size=(30, 4))
results["correlated"] = blt.inverse_as_streaming_matrix() @ jax.numpy.array(results["draws"])

# The noise multiplier, the sampling rate and the steps.
results["steps"] = [(1.1, 0.01, 1000), (0.8, 4 / 199, 1500), (6.0, 4 / 30, 1500)]
results["epsilons"] = []
for history in results["steps"]:
    accountant = opacus.accountants.PRVAccountant()
    accountant.history = [history]
    results["epsilons"].append(accountant.get_epsilon(1e-5, eps_error=0.001))


class Tokens(nn.Module):
    """An embedding, a frozen layer with LoRA beside it, and a layer norm."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(11, 24), nn.LayerNorm(24), nn.Linear(24, 3)
        self.base, self.wide = nn.Linear(24, 24).requires_grad_(False), nn.Linear(24, 24)
        self.down, self.up = nn.Linear(24, 2, bias=False), nn.Linear(2, 24, bias=False)

    def forward(self, tokens):
        x = self.table(tokens)
        x = self.norm(torch.tanh(self.wide(self.base(x) + 2 * self.up(self.down(x)))))
        return self.head(x.mean(1))


torch.manual_seed(0)
pictures = nn.Sequential(
    *(nn.Conv2d(2, 6, (3, 2), stride=2, padding=1), nn.GroupNorm(2, 6), nn.ReLU()),
    *(nn.Conv2d(6, 4, 2, groups=2, dilation=2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3)),
)
for name, model, x in (
    ("pictures", pictures, torch.randn(7, 2, 9, 7)),
    ("tokens", Tokens(), torch.randint(11, (7, 5))),
):
    y, exported = torch.randint(3, (7,)), io.BytesIO()
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    options = {
        "input_names": ["x"],
        "dynamic_axes": {"x": [0]},
        "do_constant_folding": False,
        "dynamo": False,
    }
    torch.onnx.export(model, (x,), exported, **options)
    trained = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    nn.functional.cross_entropy(opacus.GradSampleModule(model)(x), y).backward()
    norms = torch.cat([weight.grad_sample.flatten(1) for weight in trained.values()], 1).norm(dim=1)
    clip = float(norms.median())  # so that some are clipped, and some are not
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(trained.values(), 1), noise_multiplier=0, max_grad_norm=clip, expected_batch_size=7
    )
    optimizer.pre_step()
    results |= {f"{name}/gradient/{key}": weight.grad.numpy() for key, weight in trained.items()}
    results |= {
        f"{name}/{key}": value for key, value in {"x": x.numpy(), "y": y.numpy(), "clip": clip}.items()
    }
    results[f"{name}/model"] = np.frombuffer(exported.getvalue(), np.uint8)

np.savez_compressed(Path(__file__).with_name("privacy_results.npz"), **results)
