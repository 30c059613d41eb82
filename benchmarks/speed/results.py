"""Summarizes the measurements as figures, ratios and tables."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from benchmarks.speed.launchers import OUR_WAYS
from benchmarks.speed.plan import Entry
from benchmarks.speed.turn import Turn
from benchmarks.speed.workloads import PAPER_GOALS, WORKLOADS, Measure, Target, work

_WORDS = {"seconds": "time", "launch": "launch", "megabytes": "memory", "server_megabytes": "server memory"}


@dataclass(frozen=True)
class Result:
    """A summary of one entry's turns. Times are for a round, or for a step in the `step` workloads."""

    entry: Entry
    seconds: float
    fastest: float
    slowest: float
    cpu_seconds: float
    launch: float
    megabytes: float
    server_megabytes: float
    accuracy: float | None
    turns: list[Turn]


@dataclass(frozen=True)
class Ratio:
    workload: str
    target: Target
    rival: str
    value: float


def sum_up(entry: Entry, turns: list[Turn]) -> Result:
    steps = WORKLOADS[entry.workload].steps(entry.job) or 1
    seconds = [(end - start) / steps for turn in turns for start, end in pairwise(turn.ends)]
    return Result(
        entry,
        seconds=statistics.median(seconds),
        fastest=min(seconds),
        slowest=max(seconds),
        cpu_seconds=statistics.median(turn.cpu_seconds for turn in turns) / steps,
        launch=statistics.median(turn.ends[0] for turn in turns),
        megabytes=max(turn.megabytes for turn in turns),
        server_megabytes=max(turn.server_megabytes for turn in turns),
        accuracy=turns[-1].accuracy,
        turns=turns,
    )


def ratios(results: list[Result]) -> Iterator[Ratio]:
    """For each target, the best figure of any rival, under any of its settings, divided by fedort's."""
    for ours in (result for result in results if result.entry.label == "fedort"):
        workload = ours.entry.workload
        for target in WORKLOADS[workload].targets:
            rivals = [r for r in results if r.entry.workload == workload and r.entry.name in target.rivals]
            if figures := {rival.entry.label: getattr(rival, target.measure) for rival in rivals}:
                best = min(figures, key=figures.get)
                if ours.entry.job.device != "cpu":  # the goals are for CPUs
                    target = replace(target, must=None, aim=None)
                yield Ratio(workload, target, best, figures[best] / getattr(ours, target.measure))


def figures_table(results: list[Result]) -> str:
    """A table of one workload's results."""
    first, rows = results[0].entry, []
    workload = WORKLOADS[first.workload]
    unit, scale = ("ms a step", 1000) if workload.steps(first.job) else ("s a round", 1)
    for result in results:
        row = {
            first.workload: result.entry.label,
            unit: f"{scale * result.seconds:#.3g}",
            "range": f"{scale * result.fastest:#.3g}-{scale * result.slowest:#.3g}",
            "CPU": f"{scale * result.cpu_seconds:#.3g}",
            "launch, s": f"{result.launch:.2f}",
            "PSS of all, MB": f"{result.megabytes:,.0f}",
        }
        if workload.has_server:
            row["server's RSS, MB"] = f"{result.server_megabytes:,.0f}"
        if result.accuracy is not None:
            row["accuracy"] = f"{result.accuracy:.4f}"
        rows.append(row)
    return _table(rows)


def ratios_table(found: list[Ratio]) -> str:
    rows = [
        {
            "theirs over fedort's": f"{ratio.workload}: {_WORDS[ratio.target.measure]}, {ratio.rival}",
            "ratio": f"{ratio.value:.2f}×",
        }
        | _verdicts(ratio.value, ratio.target.must, ratio.target.aim)
        for ratio in found
    ]
    return _table(rows)


def papers_table(results: list[Result]) -> str:
    """PyTorch's time over ours for each paper's model and each way that we train it, and then its memory."""
    found: defaultdict[str, dict[str, float]] = defaultdict(dict)
    memory = {}
    for ours in (r for r in results if WORKLOADS[r.entry.workload].is_paper and r.entry.name in OUR_WAYS):
        model, label = ours.entry.job.model, ours.entry.label
        if rivals := [
            r for r in results if (r.entry.workload, r.entry.name) == (ours.entry.workload, "pytorch")
        ]:
            found[label][model] = min(rival.seconds for rival in rivals) / ours.seconds
            memory.setdefault(model, f"{min(rival.megabytes for rival in rivals) / ours.megabytes:.2f}×")
    for by_model in found.values():
        values = list(by_model.values())
        by_model |= dict(zip(PAPER_GOALS, (statistics.geometric_mean(values), min(values)), strict=True))
    first = next(iter(found.values()), {})
    goals = PAPER_GOALS if all(result.entry.job.device == "cpu" for result in results) else {}
    rows = [
        {"PyTorch's time over": name}
        | {label: f"{own[name]:.2f}×" if name in own else "" for label, own in found.items()}
        | {"its memory over": memory.get(name, "")}
        | _verdicts(value, *goals.get(name, (None, None)))
        for name, value in first.items()
    ]
    return _table(rows) if rows else ""


def _verdicts(value: float, must: float | None, aim: float | None) -> dict[str, str]:
    goals = {"must reach": must, "aim for": aim}
    return {k: f"{g:.2g}× {'met' if value >= g else 'MISSED'}" if g else "" for k, g in goals.items()}


def growth_table(base: Result, larger: list[Result]) -> str:
    def growth(result: Result, measure: Measure) -> str:
        return f"{getattr(result, measure) / getattr(base, measure):.2f}×"

    rows = [
        {
            f"over {base.entry.workload}": result.entry.workload,
            "work": f"{work(result.entry.job) / work(base.entry.job):.2f}×",
            **{_WORDS[measure]: growth(result, measure) for measure in ("seconds", "launch", "megabytes")},
        }
        for result in larger
    ]
    return _table(rows)


def _table(rows: list[Mapping[str, str]]) -> str:
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}

    def line(row: Mapping[str, str]) -> str:
        (key, width), *others = widths.items()
        return "  ".join([row[key].ljust(width), *(row[k].rjust(w) for k, w in others)]).rstrip()

    return "\n".join(map(line, [{key: key for key in widths}, *rows]))
