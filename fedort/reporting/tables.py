"""The report's tables, as HTML."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np

from fedort.privacy.noise import SEEDED_NOISE
from fedort.reporting.figures import Column, Group, columns_for, in_order
from fedort.reporting.grouping import differ, settings_of
from fedort.reporting.text import figure_text, setting_text, title_of, unit_of
from fedort.rounds.scores import SOURCES, is_falling
from fedort.store.run import read_header

Groups = Mapping[str, Group]

_OPEN_ROWS = 30  # a longer table starts folded
_MOST_CONFUSED = 30


def summary(groups: Groups) -> str:
    columns = columns_for(list(groups.values()))
    rows = []
    for group in groups.values():
        mishaps = "".join(
            f' <span class="mishap">{text}</span>' for text in (group.mishaps, group.doubt) if text
        )
        seeds = f'<td data-value="{len(group.trials)}">{len(group.trials)}{mishaps}</td>'
        rows.append(seeds + "".join(_figure(column, group, groups.values()) for column in columns))
    table = _table(["seeds", *(column.title for column in columns)], enumerate(groups), rows, "figures")
    each = [trial.settings for group in groups.values() for trial in group.trials]
    seeded = any(run["command"] == "simulate" and run.get("privacy.clip.kind") for run in each)
    diverged = [trial for group in groups.values() for trial in group.trials if trial.status == "diverged"]
    table += "".join(
        f'<p class="mishap">Diverged: {escape(t.name)}: {escape(str(t.reason))}</p>' for t in diverged[:5]
    )
    bounds = [
        own[0]
        for g in groups.values()
        for key, own in g.figures.items()
        if key.startswith("final_") and key.endswith("_bound")
    ]
    if bounds:
        table += (
            "<p>On the sites' data, rankings such as the AUC come from binned scores, and are within "
            f"{max(bounds):.2g} of the exact figures.</p>"
        )
    scored = any(column.key.partition("_")[2].startswith(("holdout_", "unseen_")) for column in columns)
    unprotected = (
        " The scores on the clients' own data have no noise, so they are not private either." * scored
    )
    return table + f"<p>Whatever ε is, {escape(SEEDED_NOISE)}.{unprotected}</p>" * seeded


def _figure(column: Column, group: Group, rivals: Iterable[Group]) -> str:
    if column.key not in group.figures:
        return _cell(column.text(group))
    mean, text = group.figures[column.key][0], re.sub(r"± \S+", r"<small>\g<0></small>", column.text(group))
    means = [rival.figures[column.key][0] for rival in rivals if column.key in rival.figures]
    best = min if is_falling(column.key) else max
    if column.key.startswith(("final_", "best_")) and differ(means) and mean == best(means):
        text = f"<b>{text}</b>"
    return f'<td data-value="{mean:.6g}">{text}</td>'


def settings(groups: Groups) -> str:
    given = settings_of(list(groups.values()))
    varied = {key: values for key, values in given.items() if differ(values)}
    rows = [
        "".join(_cell("–" if value is None else setting_text(value)) for value in values)
        for values in zip(*varied.values(), strict=True)
    ]
    shared = "".join(
        f"<dt>{escape(key)}</dt><dd>{escape(setting_text(values[0]))}</dd>"
        for key, values in given.items()
        if key not in varied
    )
    table = _table(varied, enumerate(groups), rows, "differences") if varied else ""
    return f"{table}<details><summary>The same in every run</summary><dl>{shared}</dl></details>"


def runs(groups: Groups) -> str:
    names, rows = [], []
    for at, group in enumerate(groups.values()):
        for trial in group.trials:
            progress = f"{len(trial.metrics)} of {trial.settings['rounds']}"
            cells = [trial.seed, progress, trial.status, trial.reason or ""]
            names.append((at, trial.name))
            rows.append("".join(map(_cell, cells)))
    return _table(["seed", "rounds", "status", "reason"], names, rows, "runs")


def client_scores(groups: Groups) -> str:
    """Each client's latest scores by name."""
    return _by_name(
        groups,
        [[trial.clients for trial in group.drawn if trial.status != "diverged"] for group in groups.values()],
        "client-scores",
    )


def baselines(groups: Groups) -> str:
    """The federated scores beside those of the data pooled, and of each site alone."""
    found = [
        [{"federated": t.metrics[-1], **t.run.baselines} for t in g.drawn if t.run.baselines]
        for g in groups.values()
    ]
    return _by_name(groups, found, "baselines")


def confusion(groups: Groups) -> str:
    """The last confusion matrices, summed over seeds. A cell is shaded by its share of the row."""
    tables = []
    for name, group in groups.items():
        for key in (f"{source}_confusion{suffix}" for source in SOURCES for suffix in ("", "_matrix")):
            found = [
                trial.metrics[-1][key] for trial in group.drawn if trial.metrics and key in trial.metrics[-1]
            ]
            if not found or len(matrix := np.sum(found, axis=0)) > _MOST_CONFUSED:
                continue
            schema = read_header(group.drawn[0].run.folder).schema
            classes = [
                *map(str, (schema.target if matrix.ndim > 2 else schema.classes) or range(len(matrix)))
            ]
            columns = (
                ["true negative", "false positive", "false negative", "true positive"]
                if matrix.ndim > 2
                else classes
            )
            head = "".join(
                f'<th scope="col">{escape(title)}</th>' for title in ["true \\ predicted", *columns]
            )
            body = "".join(
                f'<tr><th scope="row">{escape(true)}</th>'
                + "".join(
                    f'<td style="--share: {count / max(row.sum(), 1):.2f}">{count:,}</td>'
                    for count in row.flat
                )
                for true, row in zip(classes, matrix, strict=False)
            )
            caption = escape(f"{name}: {key.partition('_')[0]} data")
            tables.append(
                '<div class="wide"><table '
                f'class="confusion"><caption>{caption}</caption><thead><tr>{head}</thead><tbody>{body}</table></div>'
            )
    return "".join(tables)


def _by_name(groups: Groups, figures: Sequence[Sequence[Mapping[str, Mapping[str, Any]]]], id: str) -> str:
    """A row for each group and name. `figures` has, for each group and seed, the figures under each name."""
    seen = {key: None for seeds in figures for seed in seeds for own in seed.values() for key in own}
    keys = [*(key for key in seen if key.endswith("_examples") and id == "client-scores"), *in_order(seen)]
    keys += [
        "own" + key.removeprefix("test")
        for key in in_order("test" + key[3:] for key in seen if key.startswith("own_"))
    ]
    names, rows = [], []
    for at, (group, seeds) in enumerate(zip(groups, figures, strict=True)):
        for name in {name: None for seed in seeds for name in seed}:
            names.append((at, f"{group}: {name}" if len(groups) > 1 else name))
            rows.append(
                "".join(_mean([s[name][key] for s in seeds if key in s.get(name, ())], key) for key in keys)
            )
    table = _table(map(title_of, keys), names, rows, id) if rows else ""
    return (
        table
        if len(rows) <= _OPEN_ROWS
        else f"<details><summary>All {len(rows):,} rows</summary>{table}</details>"
    )


def _mean(values: Sequence[float], key: str) -> str:
    if not values:
        return _cell("–")
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return _cell(
        figure_text(
            statistics.fmean(values), deviation, "count" if key.endswith("_examples") else unit_of(key)
        )
    )


def _table(titles: Iterable[str], names: Iterable[tuple[int, str]], rows: Sequence[str], id: str) -> str:
    """An HTML table. `names` gives each row's group number and heading, and `rows` its other cells."""
    head = "".join(f'<th scope="col">{escape(title)}</th>' for title in ["name", *titles])
    body = "".join(
        f'<tr data-group="{at}"><th scope="row">{escape(name)}</th>{row}</tr>\n'
        for (at, name), row in zip(names, rows, strict=True)
    )
    return f'<div class="wide"><table id="{id}"><thead><tr>{head}</thead><tbody>{body}</table></div>'


def _cell(value: object) -> str:
    return f"<td>{escape(str(value))}</td>"
