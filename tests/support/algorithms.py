"""Each named algorithm as its paper states it, in float64 NumPy, on the small model of `federation`.

Each takes the cohorts of a run, and yields every round's flat weights and each client's own model.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.support import federation
from tests.support.papers import DATA, EPOCHS, LR, SIZES, batches, flat, mask, named

START = flat(federation.initial_weights())
MOMENTUM = 0.5  # of the local optimizer


def gradient(w, x, y):
    return flat(federation.gradients(named(w), x, y))


def local_sgd(w, client, number, direction):
    velocity = 0.0
    for x, y in batches(client, number):
        velocity = MOMENTUM * velocity + direction(w, x, y)
        w = w - LR * velocity
    return w


def by_size(models):
    return np.average(list(models.values()), axis=0, weights=[SIZES[client] for client in models])


def feddyn(cohorts, alpha):
    """Acar et al. 2021, Algorithm 1."""
    theta, h, slopes = START, 0.0, defaultdict(float)
    for number, cohort in enumerate(cohorts, 1):
        models = []
        for k in cohort:

            def direction(w, x, y, k=k, theta=theta):
                return gradient(w, x, y) - slopes[k] + alpha * (w - theta)

            models.append(local_sgd(theta, k, number, direction))
            slopes[k] = slopes[k] - alpha * (models[-1] - theta)
        h = h - alpha / len(DATA) * sum(model - theta for model in models)
        theta = np.mean(models, axis=0) - h / alpha
        yield theta, {}


def ditto(cohorts, mu):
    """Li et al. 2021, Algorithm 2."""
    w, own = START, {}
    for number, cohort in enumerate(cohorts, 1):
        for k in cohort:
            v = own.get(k, w)
            for x, y in batches(k, number):
                v = v - LR * (gradient(v, x, y) + mu * (v - w))
            own[k] = v
        w = by_size({k: local_sgd(w, k, number, gradient) for k in cohort})
        yield w, own


def moon(cohorts, mu, temperature):
    """PyTorch's stored result, for these settings and with every client in every round."""
    assert (mu, temperature) == (2.0, 0.5) and all(len(cohort) == len(DATA) for cohort in cohorts)
    stored = np.load(Path(__file__).parents[1] / "references" / "moon_results.npz")["weights"]
    return ((weights, {}) for weights in stored[: len(cohorts)])


def fedsam(cohorts, rho):
    """Qu et al. 2022, Algorithm 1."""

    def direction(w, x, y):
        g = gradient(w, x, y)
        return gradient(w + rho * g / np.linalg.norm(g), x, y)

    w = START
    for number, cohort in enumerate(cohorts, 1):
        w = by_size({k: local_sgd(w, k, number, direction) for k in cohort})
        yield w, {}


def fedrep(cohorts, head_epochs, personal):
    """Collins et al. 2021, Algorithm 1, with an optimizer for the head and another for the body."""
    w, heads, is_head = START, dict.fromkeys(DATA, START), mask(personal)
    for number, cohort in enumerate(cohorts, 1):
        for k in cohort:
            steps, model = list(batches(k, number)), np.where(is_head, heads[k], w)
            turn = len(steps) // EPOCHS * head_epochs
            for part, share in (is_head, steps[:turn]), (~is_head, steps[turn:]):
                velocity = 0.0
                for x, y in share:
                    velocity = MOMENTUM * velocity + gradient(model, x, y)[part]
                    model[part] -= LR * velocity
            heads[k] = model
        w = np.where(is_head, w, by_size({k: heads[k] for k in cohort}))
        yield w, {k: np.where(is_head, heads[k], w) for k in cohort}


def pfedme(cohorts, mu, inner_lr, inner_steps, server_lr):
    """Dinh et al. 2020, Algorithm 1."""
    w, own = START, {}
    for number, cohort in enumerate(cohorts, 1):
        models = {}
        for k in cohort:
            own[k] = w

            def direction(local, x, y, k=k):
                for _ in range(inner_steps):
                    own[k] = own[k] - inner_lr * (gradient(own[k], x, y) + mu * (own[k] - local))
                return mu * (local - own[k])

            models[k] = local_sgd(w, k, number, direction)
        w = (1 - server_lr) * w + server_lr * by_size(models)
        yield w, own


def mimelite(cohorts, momentum):
    """Karimireddy et al. 2021, Algorithm 1, with SGD and momentum as the base optimizer."""
    w, m = START, 0.0
    for number, cohort in enumerate(cohorts, 1):

        def direction(y, *batch, m=m):
            return (1 - momentum) * gradient(y, *batch) + momentum * m

        models = [local_sgd(w, k, number, direction) for k in cohort]
        m = (1 - momentum) * np.mean([gradient(w, *DATA[k]) for k in cohort], axis=0) + momentum * m
        w = np.mean(models, axis=0)
        yield w, {}


def qfedavg(cohorts, q):
    """Li et al. 2020, Algorithm 2."""
    w, lipschitz = START, 1 / LR
    for number, cohort in enumerate(cohorts, 1):
        deltas, hs = [], []
        for k in cohort:
            loss = federation.loss_and_accuracy(named(w), *DATA[k])[0]
            change = lipschitz * (w - local_sgd(w, k, number, gradient))
            deltas.append(loss**q * change)
            hs.append(q * loss ** (q - 1) * change @ change + lipschitz * loss**q)
        w = w - sum(deltas) / sum(hs)
        yield w, {}


def echo(cohorts):
    """An algorithm of no paper, which `own_algorithm.py` states again as a user would."""
    w, direction, pace, memory, visits = START, 0.0, 0.0, defaultdict(float), defaultdict(int)
    for number, cohort in enumerate(cohorts, 1):
        models, signs, lengths = {}, {}, {}
        for k in cohort:
            local, velocity, trail, steps = w, 0.0, 0.0, 0
            for x, y in batches(k, number):
                g = gradient(local - pace * direction, x, y)
                trail = 0.5 * trail + g / (1 + steps)
                g[mask(["b2"])] *= 2
                velocity = MOMENTUM * velocity + g / np.sqrt(1 + g @ g) + 0.1 * np.tanh(memory[k])
                local, steps = local - LR * velocity, steps + 1
            visits[k] += 1
            memory[k] = memory[k] + (trail - memory[k]) / visits[k]
            models[k] = local + 0.01 * LR * trail / number
            signs[k], lengths[k] = np.tanh(trail), np.linalg.norm(local - w) * steps / SIZES[k]
        direction, pace = by_size(signs), 0.1 * by_size(lengths)
        w = by_size(models)
        yield w, {}


CASES = {
    "feddyn": (feddyn, {"alpha": 0.3}),
    "ditto": (ditto, {"mu": 0.4}),
    "moon": (moon, {"mu": 2.0, "temperature": 0.5}),
    "fedsam": (fedsam, {"rho": 0.2}),
    "fedrep": (fedrep, {"head_epochs": 1, "personal": ["w2", "b2"]}),
    "pfedme": (pfedme, {"mu": 2.0, "inner_lr": 0.1, "inner_steps": 3, "server_lr": 1.5}),
    "mimelite": (mimelite, {"momentum": 0.6}),
    "qfedavg": (qfedavg, {"q": 1.5}),
    f"{Path(__file__).with_name('own_algorithm.py')}:echo": (echo, {}),
}
