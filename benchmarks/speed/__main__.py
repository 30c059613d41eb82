"""Measure the speed and memory of fedort, other frameworks and bare loops, running them alternately."""

import argparse
import json
import os
import platform
import signal
import sys
import tempfile
from collections import defaultdict
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

from benchmarks import isolation
from benchmarks.speed import peers
from benchmarks.speed.contenders.job import CORES
from benchmarks.speed.plan import SETTINGS, Entry, entries, order
from benchmarks.speed.results import (
    Result,
    figures_table,
    growth_table,
    papers_table,
    ratios,
    ratios_table,
    sum_up,
)
from benchmarks.speed.turn import Failed
from benchmarks.speed.usage import adopt_orphans
from benchmarks.speed.workloads import BY_DEFAULT, ON_A_GPU, SCALE_BASE, WORKLOADS
from benchmarks.speed.workspace import ROOT, Workspace
from fedort.core.errors import InputError
from fedort.data.formats.fashion_mnist import DEBIAN_FOLDER, read_fashion_mnist
from fedort.engine.compute import Compute
from fedort.engine.runtime import ort


def parse() -> tuple[argparse.Namespace, list[Entry]]:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    contenders = dict.fromkeys(name for workload in WORKLOADS.values() for name in workload.contenders)
    add = parser.add_argument
    add("workload", nargs="*", help=f"step, paper, scale, {', '.join(WORKLOADS)}")
    add(
        "--only",
        nargs="+",
        action="extend",
        default=[],
        metavar="CONTENDER",
        help=f"{', '.join(contenders)}; or one with its own settings, as in pfl:processes=1,threads=2",
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=f"for all: {', '.join(SETTINGS)}")
    add("--device", default="cpu", help="a GPU for fedort and PyTorch: cuda[:N] or webgpu[:N]")
    add("--repeats", type=int, default=1, metavar="N", help="turns for each contender")
    add("--json", type=Path, metavar="FILE", help="write every figure there too")
    add("--peers", type=Path, default=ROOT / ".venv-peers", metavar="FOLDER", help="the peers' environment")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats is at least 1")
    workloads = options.workload or (BY_DEFAULT if options.device == "cpu" else ON_A_GPU)
    try:
        return options, entries(workloads, options.only, [f"device={options.device}", *options.set])
    except ValueError as error:
        parser.error(str(error))


def go_offline(chosen: list[Entry], venv: Path) -> list[Entry]:
    """Download what is needed, and restart in a network namespace. Returns the entries that may run."""
    if any(entry.contender.is_peer or WORKLOADS[entry.workload].is_paper for entry in chosen):
        peers.install(venv)
    if not DEBIAN_FOLDER.exists() and any(WORKLOADS[entry.workload].uses_fashion_mnist for entry in chosen):
        for split in "train", "test":
            read_fashion_mnist(split, None)
    if isolation.is_isolated():
        return chosen
    if not (obstacle := isolation.obstacle()):
        os.execv(sys.executable, [sys.executable, isolation.__file__, *sys.orig_argv[1:]])
    print(f"NOT ISOLATED from the network ({obstacle}), so no peer may run\n")
    return [entry for entry in chosen if not entry.contender.is_peer]


def describe_gpu(device: str) -> str:
    try:
        gpu = Compute(device=device).resolved().gpu
    except InputError as error:
        raise SystemExit(str(error)) from None
    return f"{gpu}, {gpu.adapter.name}, with onnxruntime {ort.__version__}" if gpu else "the CPU"


def compete(workspace: Workspace, rivals: list[Entry], repeats: int) -> list[Result]:
    """Run one workload's contenders in turn. One that fails is left out, and the others continue."""
    turns, failed = defaultdict(list), set()
    for entry in order(rivals, repeats):
        if entry not in failed:
            try:
                turns[entry].append(turn := workspace.run(entry))
                progress = (
                    f"launch {turn.ends[0]:.1f} s, in all {turn.ends[-1]:.1f} s, {turn.megabytes:,.0f} MB"
                )
                print(f"{entry.workload}: {entry.label}: {progress}", file=sys.stderr)
            except Failed as failure:
                print(f"FAILED {entry.workload}: {entry.label}: {failure}\n", flush=True)
                failed.add(entry)
    return [sum_up(entry, turns[entry]) for entry in rivals if entry not in failed]


def main() -> int:
    options, chosen = parse()
    allowed, results = go_offline(chosen, options.peers), []
    if options.device != "cpu":
        print(f"On {describe_gpu(options.device)}\n")
    adopt_orphans()
    for ending in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:  # so that cleanup kills the contenders
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    (build := ROOT / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=build) as folder:
        workspace = Workspace(Path(folder), options.peers.absolute())
        for _, rivals in groupby(allowed, lambda entry: entry.workload):
            if finished := compete(workspace, list(rivals), options.repeats):
                print(figures_table(finished), end="\n\n", flush=True)
                results += finished

    if found := list(ratios(results)):
        print(ratios_table(found))
    if table := papers_table(results):
        print(table)
    scaled = {r.entry.workload: r for r in results if r.entry.workload.startswith("scale")}
    if (base := scaled.pop(SCALE_BASE, None)) and scaled:
        print(growth_table(base, list(scaled.values())))
    if options.json:
        figures = {"results": [*map(asdict, results)], "ratios": [*map(asdict, found)]}
        options.json.write_text(json.dumps({"cores": CORES, "python": platform.python_version()} | figures))
    return int(len(results) < len(chosen))


if __name__ == "__main__":
    sys.exit(main())
