"""FLamby's example of DP-SGD on Heart Disease, beside the published figures. DATA is as for flamby.py.

FLamby calibrates each site's noise for 15 epochs, and then trains for 1,500 steps, or 30 to 190 epochs.
So each ε is run twice: as it is stated, and with the noise that FLamby really adds. That differs by site, as
does the ε that it spends, so those runs give every site the ε of the median one.
"""

import argparse
import logging
import math
from functools import partial
from pathlib import Path

import numpy as np
from flamby import SEEDS, heart_sites, standardized

import fedort
from fedort.privacy.accounting import Gaussian, calibrate, epsilon

ROUNDS, STEPS, BATCH_SIZE, DELTA = 15, 100, 4, 1e-4
PUBLISHED = {None: "0.712 ± 0.024", 5: "0.704 ± 0.049", 1: "0.685 ± 0.055", 0.1: "0.606 ± 0.121"}


def really_spent(stated: float, examples: int) -> float:
    """The ε of all of a site's steps, with noise that is calibrated as FLamby does it."""

    def spent(steps: int, noise: float) -> float:
        return epsilon([Gaussian(noise, 1 / batches, steps)], DELTA)

    batches = math.ceil(examples / BATCH_SIZE)
    return spent(ROUNDS * STEPS, calibrate(partial(spent, ROUNDS * batches), stated))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/flamby/private"))
    given = parser.parse_args()
    logging.getLogger("fedort").setLevel(logging.ERROR)
    train, test = heart_sites(given.data)
    # As in FLamby, each site standardizes by its own data, which ε does not cover.
    sites = {site: standardized(own, own) for site, own in train.items()}
    tests = [standardized(part, own) for part, own in zip(test, train.values(), strict=True)]

    def accuracy(budget: float | None) -> str:
        privacy = {"unit": "example", "clip": 1.1, "epsilon": budget, "delta": DELTA} if budget else {}
        keys = {
            "rounds": ROUNDS,
            "privacy": privacy,
            "local": {"lr": 0.001, "batch_size": BATCH_SIZE, "steps": STEPS},
        }
        keys["model"] = {"name": "linear", "input_shape": [13], "classes": 1, "loss": "bce"}
        scores = []
        for seed in SEEDS:
            run = fedort.simulate(
                keys | {"seed": seed}, given.output / f"{budget}/{seed}", data=sites, workers=1
            )
            scores.append(np.mean([fedort.Trainer(run).evaluate(own)["accuracy"] for own in tests]))
        return f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"

    print("| Stated ε | fedort | Published | FLamby spends | fedort at that |\n|---|---|---|---|---|")
    for stated, published in PUBLISHED.items():
        row = [stated or "No privacy", accuracy(stated), published]
        if stated:
            spent = [really_spent(stated, len(y)) for _, y in sites.values()]
            row += [f"{min(spent):.2g} to {max(spent):.2g}", accuracy(round(float(np.median(spent)), 3))]
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
