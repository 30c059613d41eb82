"""A million virtual clients: measures memory over many rounds and runs, and CPU time against population.

Usage: python benchmarks/million.py [cost] [cohort] [rounds] [runs]

Each client generates ten examples from its number, and keeps a personal bias, so its state goes to disk.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil

import fedort

MILLION = 1_000_000
CENTRES = np.random.default_rng(0).normal(size=(10, 16))


def examples(client: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(client)
    labels = random.integers(0, 10, 10)
    return CENTRES[labels] + random.normal(size=(10, 16)), labels


def measure(bundle: Path, population: int, cohort: int, rounds: int) -> tuple[list[float], float]:
    """The megabytes resident in all processes after each round, and the median CPU seconds of a round."""
    megabytes, clock = [], []

    def note(_: object) -> None:
        processes = [psutil.Process(), *psutil.Process().children()]
        megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)
        clock.append(sum(sum(process.cpu_times()[:2]) for process in processes))

    table = {
        "rounds": rounds,
        "keep_rounds": 1,
        "model": {"path": bundle},
        "data": {"clients": population},
        "round": {"clients": cohort, "over_select": 1.2},
        "strategy": {"personal": ["fc3.bias"]},
        "fleet": {"upload": {"median": 1e6, "sigma": 1}, "availability": 0.5, "dropout": 0.05},
    }
    with tempfile.TemporaryDirectory() as scratch:
        fedort.simulate(fedort.Experiment.from_dict(table), scratch, data=examples, on_round=note)
    return megabytes, statistics.median(np.diff(clock))


def cost(bundle: Path) -> str:
    few, many = (measure(bundle, population, 1000, 8)[1] for population in (10_000, MILLION))
    return f"a round of 1,000 takes {many / few:.2f} times the CPU among 1,000,000 that it does among 10,000"


def cohort(bundle: Path) -> str:
    return f"{max(measure(bundle, MILLION, 1000, 10)[0]):.0f} MB at most, in 10 rounds of 1,000"


def rounds(bundle: Path) -> str:
    memory, _ = measure(bundle, MILLION, 100, 200)
    return f"{memory[9]:.0f} MB after 10 rounds of 100, {memory[-1]:.0f} after 200, peak {max(memory):.0f}"


def runs(bundle: Path) -> str:
    memory = [measure(bundle, MILLION, 50, 2)[0][-1] for _ in range(20)]
    return f"{memory[0]:.0f} MB in the first of 20 runs, and {memory[-1]:.0f} in the last"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = fedort.Experiment.from_dict({"rounds": 1, "model": {"name": "mlp", "input_shape": [16]}})
        prepared = fedort.prepare(model, Path(folder, "bundle"))
        for part in cost, cohort, rounds, runs:
            if part.__name__ in sys.argv or not sys.argv[1:]:
                print(f"{part.__name__}: {part(prepared)}", flush=True)
