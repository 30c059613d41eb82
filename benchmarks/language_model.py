"""A LoRA step of fedort and of PyTorch with PEFT: its time, its memory, and what it learns.

    python benchmarks/language_model.py FOLDER/experiment.toml [--steps N] [--set KEY=VALUE ...]

FOLDER is from `fedort import --task causal-lm`, and this needs that command's extras and peft. Each contender
has a process and one thread, starts from the same adapter, and takes the same batches of all the sites' text.
"""

import argparse
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def write_batches(path: Path, folder: Path, steps: int, overrides: list[str]) -> None:
    import fedort
    from fedort.cli.flags import parse_value
    from fedort.config.validation import plain
    from fedort.data.dataset import Dataset
    from fedort.data.partition.schemes import hold_out
    from fedort.data.partition.training_data import TrainingData
    from fedort.data.text.padding import trimmed
    from fedort.preparation.prepare import build_bundle
    from fedort.store.hub_formats import export_peft

    keys = {key: parse_value(value) for key, _, value in (text.partition("=") for text in overrides)}
    experiment = fedort.Experiment.load(path, keys)
    bundle, size = build_bundle(experiment.model, 0, folder / "bundle"), experiment.local.batch_size
    sites = TrainingData(experiment.data).population(experiment.data, bundle.signature, 0, None)
    halves = zip(*(hold_out(sites.data_of(site), 0.2, 0, site) for site in sites.clients), strict=True)
    train, test = (Dataset.joined(half) for half in halves)
    order = np.resize(np.random.default_rng(0).permutation(len(train)), (steps, size))
    batches = {f"train-{at:04}": train.take(rows) for at, rows in enumerate(order)}
    batches |= {f"test-{at:04}": test.take(slice(at, at + size)) for at in range(0, len(test), size)}
    for name, batch in batches.items():
        np.savez(folder / name, **trimmed(batch, sites.schema, bundle.signature).arrays)
    export_peft(bundle, bundle.initial_weights(), sites.schema, folder / "adapter")
    (folder / "local.json").write_text(json.dumps(plain(experiment.local)))


def with_fedort(folder: Path, local: dict):
    from fedort.algorithms import plain
    from fedort.config.settings import LocalSettings
    from fedort.config.validation import convert
    from fedort.data.dataset import Dataset
    from fedort.engine.compute import Compute
    from fedort.engine.evaluator import Evaluator
    from fedort.engine.loading import load_module
    from fedort.rounds.personal import ParameterSplit
    from fedort.store.bundle import Bundle

    bundle, compute, numbers = (
        Bundle.open(folder / "bundle"),
        Compute(threads=1).resolved(),
        itertools.count(),
    )
    program = plain.fused(convert(local, LocalSettings), ParameterSplit(bundle.manifest))
    module, evaluator = load_module(bundle, program, compute), Evaluator(bundle, compute)
    module.set_weights(bundle.initial_weights())
    module.reset([])

    def step(batch):
        module.set_scalars(lr=local["lr"], steps=(number := next(numbers)))
        module.step(Dataset(batch, "a batch"), number)

    return step, lambda batch: evaluator.score(module.get_weights(), Dataset(batch, "a batch")).loss


def with_peft(folder: Path, local: dict):
    import peft
    import torch

    torch.set_num_threads(1)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(
        folder / "adapter", is_trainable=True, dtype=torch.float32
    )
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], local["lr"])

    def loss(batch):
        inputs = {name.replace("target", "labels"): torch.from_numpy(array) for name, array in batch.items()}
        return model(**inputs, use_cache=False).loss

    def step(batch):
        model.train()
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    @torch.no_grad()
    def score(batch):
        model.eval()
        return loss(batch).item()

    return step, score


CONTENDERS = {"fedort": with_fedort, "PyTorch with PEFT": with_peft}


def take_turn(name: str, folder: Path) -> None:
    step, score = CONTENDERS[name](folder, json.loads((folder / "local.json").read_text()))
    train, test = (
        [dict(np.load(path)) for path in sorted(folder.glob(f"{kind}-*"))] for kind in ("train", "test")
    )
    tokens = [(batch["target"][:, 1:] >= 0).sum() for batch in test]
    before, seconds = np.exp(np.average(list(map(score, test)), weights=tokens)), []
    for batch in train:
        started = time.perf_counter()
        step(batch)
        seconds.append(time.perf_counter() - started)
    after = np.exp(np.average(list(map(score, test)), weights=tokens))
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    print(f"| {name} | {statistics.median(seconds):.2f} | {peak:,.0f} | {before:.3f} | {after:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", type=Path)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--turn", choices=CONTENDERS, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.turn:
        return take_turn(given.turn, given.experiment)
    with tempfile.TemporaryDirectory() as folder:
        write_batches(given.experiment, Path(folder), given.steps, given.set)
        print(
            "| | Seconds a step | Peak MiB | Perplexity before | After |\n|---|---|---|---|---|", flush=True
        )
        for name in CONTENDERS:
            command = [sys.executable, __file__, folder, "--turn", name]
            subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})
    return None


if __name__ == "__main__":
    main()
