"""One of the report's charts as a file of its own: a picture, or its data."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedort.core.csv_files import write_rows
from fedort.core.errors import InputError, suggestion
from fedort.core.extras import require
from fedort.core.files import replacing
from fedort.core.text import escaped
from fedort.reporting.charts import chart_data
from fedort.reporting.figures import Group

SUFFIXES = (".svg", ".png", ".pdf", ".csv")
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#222222")  # as in charts.css
_DASHES = ("-", "--", ":", "-.")
_UNITS = {"percent": ("%", 0.01), "seconds": ("s", 1), "bytes": ("MB", 1e6), "": ("", 1)}


def write_chart(groups: Mapping[str, Group], path: Path, key: str | None, against: str) -> None:
    """Write the chart of one metric, by default the first. A CSV file has by default them all."""
    data = chart_data(groups, in_full=True)
    keys, axes = [chart["key"] for chart in data["charts"]], {axis["key"]: axis for axis in data["axes"]}
    chosen = [at for at, own in enumerate(keys) if key in (None, own, own.partition("_")[2])]
    if not chosen:
        raise InputError(
            f"there is no chart of {key}; {suggestion(str(key), keys)}" if keys else "no run has a round yet"
        )
    if against not in axes:
        raise InputError(f"the runs have no {against} to plot against; {suggestion(against, axes)}")
    if path.suffix.lower() == ".csv":
        header = ["series", "metric", *axes, "mean", "deviation", "seeds"]
        write_rows(
            path, header, (row for at in chosen[: 1 if key else None] for row in _rows(data, at, list(axes)))
        )
    else:
        _draw(data, chosen[0], axes[against], path)


def _rows(data: Mapping[str, Any], metric: int, axes: list[str]) -> Iterator[list[object]]:
    for group in data["groups"]:
        for at, mean in enumerate(group["mean"][metric] or ()):
            if mean is not None:
                places = [group["axes"][axis][at] if axis in group["axes"] else None for axis in axes]
                deviation = (group["deviation"][metric] or None) and group["deviation"][metric][at]
                yield [
                    group["name"],
                    data["charts"][metric]["key"],
                    *places,
                    mean,
                    deviation,
                    group["seeds"][at],
                ]


def _draw(data: Mapping[str, Any], metric: int, axis: Mapping[str, str], path: Path) -> None:
    figure = require("matplotlib.figure", "plots", f"{path}: drawing this").Figure(
        (6.4, 4), layout="constrained"
    )
    plot, chart, handles = figure.subplots(), data["charts"][metric], {}
    (x_unit, x_size), (y_unit, y_size) = _UNITS[axis["unit"]], _UNITS[chart["unit"]]
    drawn = []
    for at, group in enumerate(data["groups"]):
        if group["mean"][metric] and axis["key"] in group["axes"]:
            columns = group["axes"][axis["key"]], group["mean"][metric], group["seeds"]
            points = np.array([*columns, group["deviation"][metric] or [None] * len(group["seeds"])], float)
            x, mean, seeds, deviation = points[:, np.isfinite(points[1])] / [
                [x_size],
                [y_size],
                [1],
                [y_size],
            ]
            colour, dash = _COLOURS[at % len(_COLOURS)], _DASHES[at // len(_COLOURS) % len(_DASHES)]
            (handles[group["name"]],) = plot.plot(x, mean, dash, color=colour, marker="." * (len(x) <= 12))
            plot.fill_between(x, mean - deviation, mean + deviation, color=colour, alpha=0.16, linewidth=0)
            fewer = np.flatnonzero(np.diff(seeds) < 0) + 1
            plot.plot(
                x[fewer],
                mean[fewer],
                "^",
                x[-1:] if group["diverged"] else [],
                mean[-1:] if group["diverged"] else [],
                "x",
                color=colour,
            )
            drawn.append(mean)
    for (title, level), dash in zip(chart["levels"].items(), _DASHES[1:], strict=False):
        handles[title] = plot.axhline(level / y_size, color="grey", linestyle=dash, linewidth=1)
    everything = np.concatenate(drawn)
    if (
        chart["loss"]
        and everything.max()
        > (ceiling := 10 * np.sort([max(m[0], np.median(m)) for m in drawn])[(len(drawn) - 1) // 2])
        > 0
    ):
        plot.set_ylim(0, 1.1 * everything[everything <= ceiling].max())  # one that blew up leaves the chart
    if axis["key"] == "round":
        plot.xaxis.get_major_locator().set_params(integer=True)
    plot.set_xlabel(axis["title"] + f" ({x_unit})" * bool(x_unit))
    plot.set_ylabel(escaped(chart["title"]) + f" ({y_unit})" * bool(y_unit), parse_math=False)
    plot.grid(color="#e2e5ea")
    legend = figure.legend(
        handles.values(), map(escaped, handles), loc="outside lower center", frameon=False, ncols=2
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name stays text
    figure.set_figheight(3.8 + 0.11 * len(handles))
    figure.savefig(content := io.BytesIO(), format=path.suffix.lower()[1:], dpi=300)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content.getvalue())
