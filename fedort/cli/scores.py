"""Scores as tables for a terminal."""

from collections.abc import Mapping
from typing import Any

from fedort.core.text import aligned, escaped
from fedort.rounds.scores import SOURCES, by_client, is_score

Figures = Mapping[str, Any]

_MOST_COLUMNS = 8


def figure(value: object) -> str:
    return f"{value:#.4g}".rstrip(".") if isinstance(value, float) else "" if value is None else f"{value:,}"


def table(rows: Mapping[str, Figures]) -> list[str]:
    """A row for each name. A single one is listed downwards."""
    keys = list(
        {key: None for row in rows.values() for key, value in row.items() if not isinstance(value, list)}
    )
    if len(rows) == 1:
        return aligned([[escaped(key), figure(row[key])] for row in rows.values() for key in keys], "<>")
    cells = [["", *keys], *([name, *(figure(row.get(key)) for key in keys)] for name, row in rows.items())]
    return aligned([list(map(escaped, row)) for row in cells], "<" + ">" * len(keys))


def table_by_name(figures: Figures, whole: str) -> list[str]:
    """The figures of each client that has some, and then those of the `whole`."""
    return table(
        by_client(figures) | {whole: {key: value for key, value in figures.items() if "/" not in key}}
    )


def client_tables(metrics: Figures) -> list[str]:
    """A round's scores for each client, if it has them by name."""
    lines: list[str] = []
    for source in SOURCES:
        keys = [key for key in metrics if key.startswith(f"{source}_")]
        own = {
            key.removeprefix(f"{source}_"): metrics[key]
            for key in keys
            if is_score(key.partition("/")[0]) or "_examples" in key
        }
        lines += table_by_name(own, f"all ({source})") if by_client(own) else []
    return lines


def baseline_table(baselines: Mapping[str, Figures], metrics: Figures) -> list[str]:
    if not baselines:
        return []
    keys = [key for key in baselines["pooled"] if is_score(key) and key in metrics][:_MOST_COLUMNS]
    return table(
        {
            name: {key: row.get(key) for key in keys}
            for name, row in {"federated": metrics, **baselines}.items()
        }
    )


def confusion_lines(figures: Figures) -> list[str]:
    matrix = figures.get("confusion") or figures.get("confusion_matrix")
    if not matrix or isinstance(matrix[0][0], list):
        return []
    named = [escaped(str(name)) for name in figures.get("classes", ())]
    names = [*named, *map(str, range(len(named), len(matrix)))]
    rows = [
        ["true \\ predicted", *names],
        *([n, *map(figure, row)] for n, row in zip(names, matrix, strict=True)),
    ]
    return ["", *aligned(rows, "<" + ">" * len(matrix))]
