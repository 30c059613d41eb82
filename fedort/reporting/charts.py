"""Builds the JSON from which the report's script draws its charts."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedort.reporting.curves import curves_of
from fedort.reporting.figures import Group
from fedort.reporting.grouping import names_by
from fedort.reporting.text import unit_of

_MAIN = ("test_accuracy", "test_loss", "holdout_accuracy", "holdout_loss", "train_loss")
_QUANTILES = [f"holdout_accuracy_{name}" for name in ("min", "p10", "median", "p90", "max")]
_TITLES = {
    **{key: key.replace("_", " ").capitalize() for key in _MAIN},
    "holdout_accuracy_p10": "Accuracy of the 10th-percentile client",
    "holdout_accuracy_std": "Deviation of accuracy over clients",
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
_MOST_CLASSES = 50


def chart_data(groups: Mapping[str, Group]) -> dict[str, Any]:
    """The axes, charts, curves and label counts of a report."""
    points = min(max(_POINTS // len(groups), 100), 500)
    curves = [curves_of(group.drawn, points) for group in groups.values()]
    charts = _charts([curve["mean"] for curve in curves])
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
    charts = []
    for key in dict.fromkeys([*_TITLES, *values]):
        shown_elsewhere = key == "simulated_time" or (key in _QUANTILES and key not in _TITLES)
        constant = key in _TITLES and key not in _MAIN and len(values.get(key, set()) - {None}) < 2
        if key in values and not shown_elsewhere and not constant:
            section = (
                "main" if key in _MAIN else "clients" if key.startswith("holdout_accuracy_") else "other"
            )
            title, loss = _TITLES.get(key, key), key in _MAIN and key.endswith("_loss")
            charts.append(
                {"key": key, "title": title, "unit": unit_of(key), "loss": loss, "section": section}
            )
    return charts


def _spread(group: Group) -> list[float] | None:
    """The five quantiles of accuracy across clients at the last evaluation, if the runs have them."""
    finals = [group.figures.get(f"final_{key}") for key in _QUANTILES]
    return [round(final[0], 4) for final in finals if final] if all(finals) else None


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
