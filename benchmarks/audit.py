"""An audit of each mechanism with planted clients or examples: the ε that an attacker can show it to have.

Usage: python benchmarks/audit.py [CANARIES]

Each canary pushes one weight of a linear model as far as the clip allows. Half of them have zeros for data,
as in the neighbouring run. The attacker sees every round's model, and scores each canary by its own weight.
The gap between the two halves' scores, less what chance could explain at 99%, gives the ε of a Gaussian
mechanism (Andrew et al. 2023). It must be below the claim, and above it once the noise is halved.
"""

import logging
import sys
import tempfile
from pathlib import Path

import dp_accounting
import numpy as np
from scipy import linalg, stats

import fedort
from fedort.store.run import read_checkpoint

ROUNDS, TURNS, DELTA = 12, 3, 1e-5
LIMITS = {"max_participations": TURNS, "min_separation": ROUNDS // TURNS, "noise_multiplier": 2.0}
MECHANISMS = {
    "Independent": LIMITS,
    "Correlated": LIMITS | {"noise": "correlated"},
    "Distributed": LIMITS | {"noise": "distributed", "secure_aggregation": True, "max_dropout": 0},
    "DP-SGD": {"unit": "example", "noise_multiplier": 3.0},
}


def audit(privacy: dict, canaries: int, folder: Path) -> tuple[float, float]:
    """The claimed ε, and the one that the attack shows."""
    is_planted = np.arange(canaries) % 2 == 0
    x, y = np.diag(1e4 * is_planted).astype(np.float32), np.full((canaries, 1), 1e12, np.float32)
    keys = {"rounds": ROUNDS, "privacy": privacy | {"clip": 1, "delta": DELTA}}
    keys["model"] = {"name": "linear", "input_shape": [canaries], "classes": 1, "loss": "l1"}
    keys["data"] = {"standardize": False, "standardize_target": False}
    if by_example := "unit" in privacy:
        data, keys["local"] = [(x, y)], {"batch_size": canaries // 4, "lr": 1}
    else:
        data = {str(at): (x[[at]], y[[at]]) for at in range(canaries)}
        keys |= {"round": {"clients": canaries * TURNS // ROUNDS}, "local": {"lr": 1}}
    run = fedort.simulate(keys, folder, data=data, workers=1)

    weights = [max(run.weights(number).values(), key=np.size).ravel() for number in range(ROUNDS + 1)]
    took_part = np.ones((ROUNDS, canaries))
    for at in () if by_example else range(ROUNDS):
        took_part[at] = np.isin(np.arange(canaries), np.array(read_checkpoint(folder, at + 1).cohort, int))
    whitening = np.eye(ROUNDS)
    if blt := run.experiment["privacy"]["blt"]:
        column = np.power(blt["decays"], np.arange(ROUNDS - 1)[:, None]) @ blt["scales"]
        whitening = linalg.toeplitz([1, *column], np.zeros(ROUNDS))
    signals = whitening @ took_part
    scores = (signals * (whitening @ np.diff(weights, axis=0))).sum(0) / np.linalg.norm(signals, axis=0)

    gap = (scores[is_planted].mean() - scores[~is_planted].mean()) / scores[~is_planted].std(ddof=1)
    least = gap - stats.norm.ppf(0.99) * np.sqrt((4 + gap**2) / canaries)
    return run.metrics[-1]["epsilon"], dp_accounting.get_epsilon_gaussian(1 / max(least, 1e-3), DELTA)


if __name__ == "__main__":
    logging.getLogger("fedort").setLevel(logging.ERROR)
    count, holds = int(sys.argv[1]) if sys.argv[1:] else 2000, True
    print("| | Claimed ε | Shown | Shown with half the noise |\n|---|---|---|---|")
    for name, settings in MECHANISMS.items():
        with tempfile.TemporaryDirectory() as scratch:
            claimed, shown = audit(settings, count, Path(scratch, "whole"))
            halved = settings | {"noise_multiplier": settings["noise_multiplier"] / 2}
            cut = audit(halved, count, Path(scratch, "cut"))[1]
        print(f"| {name} | {claimed:.2f} | {shown:.2f} | {cut:.2f} |", flush=True)
        holds &= shown < claimed < cut
    sys.exit(not holds)
