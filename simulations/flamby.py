"""FLamby's benchmarks on Heart Disease and on TCGA-BRCA, beside the published figures.

DATA is a folder with UCI's four processed.*.data files, or one with FLamby's brca.csv and
train_test_split.csv in or below it. Heart needs scikit-learn, whose split FLamby uses.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import fedort

Split = tuple[np.ndarray, np.ndarray]


class WeightedScaffold(fedort.Algorithm):
    """SCAFFOLD as FLamby has it. Its corrections cancel in the mean by examples, not in the plain one."""

    def begin(self, client):
        drift = (client.received - client.kept["last"]) / (client.lr * client.total_steps)
        client.kept["correction"] += drift * (client.round > 1)

    def step(self, client, batch):
        client.descend(client.gradient(client.weights, batch) - client.kept["correction"])

    def finish(self, client):
        client.kept["last"] = client.weights


SEEDS = range(42, 47)
ADAPTIVE = {"beta1": 0.9, "beta2": 0.999, "tau": 1e-8}
# Each row's local rate and strategy, and then the published mean and deviation. Pooled has no strategy.
HEART = {
    "Pooled": (0.001, None, 0.795, 0.003),
    "FedAvg": (0.001, {"name": "fedavg"}, 0.748, 0.027),
    "SCAFFOLD, weighted by examples": (0.001, WeightedScaffold(), 0.748, 0.027),
    "scaffold": (0.001, {"name": "scaffold"}, 0.748, 0.027),
    "FedAdam": (0.01, {"name": "fedadam", "server_lr": 0.01} | ADAPTIVE, 0.779, 0.015),
    "FedYogi": (0.003162, {"name": "fedyogi", "server_lr": 0.01} | ADAPTIVE, 0.779, 0.015),
}
BRCA = {
    "FedAdam": (0.01, {"name": "fedadam", "server_lr": 0.1} | ADAPTIVE, 0.842, 0.017),
    "FedYogi": (0.01, {"name": "fedyogi", "server_lr": 0.1} | ADAPTIVE, 0.842, 0.017),
}


def find(folder: Path, name: str) -> Path:
    if (path := next(folder.rglob(name), None)) is None:
        raise SystemExit(f"{folder}: there is no {name} in it")
    return path


def joined(parts: list[Split]) -> Split:
    return np.concatenate([x for x, _ in parts]), np.concatenate([y for _, y in parts])


def standardized(part: Split, like: Split) -> Split:
    return (part[0] - like[0].mean(0)) / (like[0].std(0, ddof=1) + 1e-9), part[1]


def heart_sites(folder: Path) -> tuple[dict[str, Split], list[Split]]:
    """Each site's training data, and its test data."""
    from sklearn.model_selection import train_test_split

    train, test = {}, []
    for site in "cleveland", "hungarian", "switzerland", "va":
        # The three columns before the label are mostly missing, and FLamby leaves them out.
        rows = np.genfromtxt(find(folder, f"processed.{site}.data"), delimiter=",", usecols=[*range(10), 13])
        rows = rows[~np.isnan(rows).any(1)]
        x = np.hstack([rows[:, [0, 1, 3, 4, 5, 7, 8, 9]], rows[:, [2]] == [2, 3, 4], rows[:, [6]] == [1, 2]])
        y = (rows[:, 10] > 0).astype(int)
        strata = y if np.bincount(y, minlength=2).min() > 2 else None
        sizes = {"train_size": 0.66, "test_size": 1 - 0.66}
        first, second = train_test_split(np.arange(len(y)), **sizes, random_state=43, stratify=strata)
        train[site] = x[first], y[first]
        test.append((x[second], y[second]))
    return train, test


def heart(folder: Path) -> tuple[dict[str, Split], Split, Split]:
    """Each site's training data by its own statistics, and the pooled training and test data by theirs."""
    train, test = heart_sites(folder)
    pooled = joined(list(train.values()))
    sites = {site: standardized(own, own) for site, own in train.items()}
    return sites, standardized(pooled, pooled), standardized(joined(test), pooled)


def brca(folder: Path) -> tuple[dict[str, Split], Split, Split]:
    """Each region's training data, and the pooled training and test data.

    A target is the time and the event.
    """
    with find(folder, "brca.csv").open() as table, find(folder, "train_test_split.csv").open() as split:
        patients = {pid: np.array(rest, float) for pid, *rest in list(csv.reader(table))[1:]}
        folds: dict[str, list[np.ndarray]] = {}
        for row in csv.DictReader(split):
            if row["pid"] in patients:
                folds.setdefault(row["fold2"], []).append(patients[row["pid"]])
    parts = {fold: (np.array(rows)[:, :-2], np.array(rows)[:, [-1, -2]]) for fold, rows in folds.items()}
    sites = {fold: part for fold, part in parts.items() if fold.startswith("train")}
    return sites, joined(list(sites.values())), joined([parts[fold] for fold in parts if fold not in sites])


# The data, the rows, the loss, the metric, the batch size, and the rounds of 100 steps.
BENCHMARKS = {
    "heart": (heart, HEART, "bce", "accuracy", 4, 15),
    "tcga-brca": (brca, BRCA, "cox", "c_index", 8, 5),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/flamby"))
    given = parser.parse_args()
    read, rows, loss, metric, batch_size, rounds = BENCHMARKS[given.benchmark]
    sites, pooled, test = read(given.data)
    model = {"name": "linear", "input_shape": test[0].shape[1:], "classes": 1, "loss": loss}
    print("| | fedort | Published |\n|---|---|---|")
    for name, (lr, strategy, mean, deviation) in rows.items():
        local = {"lr": lr, "batch_size": batch_size} | (
            {"steps": 100} if strategy else {"optimizer": "adam", "epochs": 50}
        )
        keys = {
            "rounds": rounds if strategy else 1,
            "model": model,
            "local": local,
            "strategy": strategy if isinstance(strategy, dict) else {},
        }
        scores = [
            fedort.simulate(
                keys | {"seed": seed},
                given.output / given.benchmark / name / f"seed-{seed}",
                data=sites if strategy else [pooled],
                test=test,
                strategy=strategy if isinstance(strategy, fedort.Algorithm) else None,
                workers=1,
            ).metrics[-1][f"test_{metric}"]
            for seed in SEEDS
        ]
        print(
            f"| {name} | {np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f} | {mean} ± {deviation} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
