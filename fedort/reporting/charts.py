"""Builds the JSON from which the report's script draws its charts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedort.reporting.curves import curves_of
from fedort.reporting.figures import Group, in_order
from fedort.reporting.grouping import names_by
from fedort.reporting.text import title_of, unit_of
from fedort.rounds.scores import BASELINE, SOURCES, SPREAD, is_falling

_QUANTILES = [f"holdout_{name}" for name in SPREAD[:-1]]
_TITLES = {
    "train_loss": "Train loss",
    "holdout_accuracy_p10": "Accuracy of the 10th-percentile client, of those evaluated",
    "holdout_accuracy_std": "Deviation of accuracy over the clients evaluated",
    "holdout_examples": "Held-out examples",
    "epsilon": "Privacy spent (ε)",
    "clients": "Clients in a round",
    "staleness": "Staleness",
    "lr": "Local learning rate",
    "seconds": "Wall time of a round",
    "simulated_seconds": "Simulated time of a round",
    "bytes_up": "Bytes up in a round",
    "bytes_down": "Bytes down in a round",
}
_AXES = {"round": "Rounds", "seconds": "Wall time", "simulated_time": "Simulated time", "bytes": "Bytes"}
_POINTS = 2400  # rounds kept for each metric, shared among the groups
_ALL_POINTS = 2**20
_MOST_CLASSES = 50


def chart_data(groups: Mapping[str, Group], in_full: bool = False) -> dict[str, Any]:
    """The axes, charts, curves and label counts of a report. `in_full` keeps every round and digit."""
    points = min(max(_POINTS // len(groups), 100), 500)
    curves = [
        curves_of(group.drawn, *((_ALL_POINTS, 9) if in_full else (points, 4))) for group in groups.values()
    ]
    charts = _charts([curve["mean"] for curve in curves])
    for chart in charts:
        chart["levels"] = _levels(chart["key"], list(groups.values()))
    return {
        "axes": [
            {"key": key, "title": title, "unit": unit_of(key)}
            for key, title in _AXES.items()
            if any(key in curve["axes"] for curve in curves)
        ],
        "charts": charts,
        "groups": [
            {
                "name": name,
                "diverged": group.drawn[0].status == "diverged",
                "axes": curve["axes"],
                "seeds": curve["seeds"],
                "mean": [curve["mean"].get(chart["key"]) for chart in charts],
                "deviation": [curve["deviation"].get(chart["key"]) for chart in charts],
                "spread": _spread(group),
            }
            for (name, group), curve in zip(groups.items(), curves, strict=True)
        ],
        "labels": _label_maps(groups),
    }


def _charts(groups: list[dict[str, list[float | None]]]) -> list[dict[str, Any]]:
    """Choose the metrics to chart, each with its title, unit and section."""
    values: dict[str, set[float | None]] = {}
    for means in groups:
        for key, column in means.items():
            values.setdefault(key, set()).update(column)
    charts, main = [], [*in_order(values), "train_loss"]
    for key in dict.fromkeys([*main, *_TITLES, *values]):
        is_detail = key.partition("_")[0] in SOURCES and key.endswith(
            ("_bound", BASELINE, *SPREAD, "_examples")
        )
        shown_elsewhere = key == "simulated_time" or (is_detail and key not in _TITLES)
        constant = key in _TITLES and key not in main and len(values.get(key, set()) - {None}) < 2
        if key in values and not shown_elsewhere and not constant:
            section = "main" if key in main else "clients" if key.startswith("holdout_accuracy_") else "other"
            title = _TITLES.get(key) or (key[0].upper() + title_of(key)[1:] if key in main else key)
            charts.append(
                {
                    "key": key,
                    "title": title,
                    "unit": unit_of(key),
                    "loss": key in main and is_falling(key),
                    "section": section,
                }
            )
    return charts


def _levels(key: str, groups: Sequence[Group]) -> dict[str, float]:
    """The figures to read a curve against, where all the groups that have them agree."""
    source, _, name = key.partition("_")
    commonest = (
        group.figures.get(f"final_{source}_{BASELINE}", [None])[0] for group in groups if name == "accuracy"
    )
    pooled = (trial.run.baselines.get("pooled", {}).get(key) for group in groups for trial in group.trials)
    found: dict[str, set[Any]] = {
        "commonest class": {*commonest} - {None},
        "all data pooled": {*pooled} - {None},
    }
    return {title: values.pop() for title, values in found.items() if len(values) == 1}


def _spread(group: Group) -> dict[str, Any] | None:
    """Five quantiles of accuracy across clients, and what they are taken over."""
    key, trials = "holdout_accuracy", group.drawn
    if trials[0].status == "diverged":
        return None
    if all(trial.clients for trial in trials) and (
        scores := [own[key] for t in trials for own in t.clients.values() if key in own]
    ):
        over = "each client's latest score" + ", in every seed" * (len(trials) > 1)
        return {"quantiles": np.quantile(scores, [0, 0.1, 0.5, 0.9, 1]).round(4).tolist(), "over": over}
    finals = [group.figures.get(f"final_{key}") for key in _QUANTILES]
    over = "the clients of the last evaluation" + ", each figure a mean over seeds" * (len(trials) > 1)
    return (
        {"quantiles": [round(final[0], 4) for final in finals if final], "over": over}
        if all(finals)
        else None
    )


def _label_maps(groups: Mapping[str, Group]) -> list[dict[str, Any]]:
    """The label counts of each distinct partition, among the groups' first seeds."""
    splits: dict[str, Group] = {}
    for group in groups.values():
        if counts := group.trials[0].run.label_counts:
            splits.setdefault(json.dumps(counts), group)
    titles = names_by(list(splits.values()), "data.")
    return [
        _label_map(json.loads(split)) | {"title": title or "Training data", "seed": str(group.trials[0].seed)}
        for (split, group), title in zip(splits.items(), titles, strict=True)
    ]


def _label_map(counts: Mapping[str, list[int]]) -> dict[str, Any]:
    """One partition's counts by client and class. Neighbouring classes are merged if there are too many."""
    classes = max(map(len, counts.values()))
    table = np.array([row + [0] * (classes - len(row)) for row in counts.values()])
    rows = np.array_split(np.arange(classes), min(classes, _MOST_CLASSES))
    return {
        "clients": list(counts),
        "classes": [f"{row[0]}–{row[-1]}" if len(row) > 1 else str(row[0]) for row in rows],
        "counts": np.add.reduceat(table, [row[0] for row in rows], axis=1).tolist(),
    }
