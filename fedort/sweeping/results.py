"""A sweep's results: a table for the terminal, and two CSV files."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedort.core.files import replacing
from fedort.core.text import aligned
from fedort.reporting.figures import Group, columns_for, figures_of
from fedort.reporting.text import setting_text

SUMMARY = "summary.csv"
RUNS = "runs.csv"

Row = dict[str, Any]


class Results:
    """A sweep's results, which print as a table. `summary` has a row per point, and `runs` one per run."""

    summary: list[dict[str, Any]]
    runs: list[dict[str, Any]]

    def __init__(self, points: Sequence[tuple[dict[str, Any], Group]]) -> None:
        self._points = points
        self.summary = [values | _summary(group) for values, group in points]
        self.runs = [
            values
            | {"seed": trial.seed, "folder": trial.name, "status": trial.status}
            | _apart(values, figures_of(trial))
            | {"reason": trial.reason}
            for values, group in points
            for trial in group.trials
        ]

    def __repr__(self) -> str:
        columns = columns_for([group for _, group in self._points])
        keys = list(self._points[0][0])
        rows = [[*keys, "seeds", *(column.title for column in columns), ""]]
        for values, group in self._points:
            figures = [column.text(group) for column in columns]
            rows.append(
                [*map(setting_text, values.values()), str(len(group.trials)), *figures, group.mishaps]
            )
        return "\n".join(aligned(rows, "<" * len(keys) + ">" * (len(columns) + 1) + "<"))


def _summary(group: Group) -> Row:
    row: Row = {"seeds": len(group.trials), "diverged": sum(t.status == "diverged" for t in group.trials)}
    for key, (mean, deviation) in group.figures.items():
        row |= {f"{key}_mean": mean, f"{key}_std": deviation}
    return row


def _apart(values: Row, figures: Row) -> Row:
    """Rename figures that clash with a key of the grid, as `rounds` does for a run that ended early."""
    return {f"{key}_completed" if key in values else key: value for key, value in figures.items()}


def write_csv(path: Path, rows: list[Row]) -> None:
    keys = list({key: None for row in rows for key in row})
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, keys))
    writer.writerows([_cell(row.get(key)) for key in keys] for row in rows)
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"  # Excel knows UTF-8 only by its mark
    with replacing(path) as file:
        file.write(text.getvalue().encode(encoding, errors="backslashreplace"))


def _cell(value: Any) -> Any:
    """A CSV cell. An apostrophe keeps a spreadsheet from taking text for a formula or a number."""
    if value is None or type(value) in (int, float):
        return value
    text = setting_text(value)
    return f"'{text}" if re.match(r"\s*([=+\-@]|[\d.][\d.,:/eE+\-%\s]*$)", text) else text
