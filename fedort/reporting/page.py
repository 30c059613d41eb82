"""The report as one HTML document. Its tables are written here, and its script draws the charts."""

import base64
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from html import escape
from pathlib import Path
from string import Template

from fedort.privacy.noise import SEEDED_NOISE
from fedort.reporting.charts import chart_data
from fedort.reporting.figures import Column, Group, columns_for
from fedort.reporting.grouping import differ, settings_of
from fedort.reporting.text import counted, setting_text

_ASSETS = Path(__file__).with_name("assets")
_CHARTS = Path(__file__).parents[1] / "charts"
_LIBRARIES = (_CHARTS / "vendor/chart.umd.min.js", _CHARTS / "vendor/chartjs-plugin-zoom.min.js")
_SCRIPTS = (
    _CHARTS / "charts.js",
    *(_ASSETS / f"{name}.js" for name in ("units", "curves", "clients", "page")),
)


def render(title: str, groups: Mapping[str, Group]) -> str:
    """The whole report, with its styles, scripts and data inline."""
    scripts = [*map(_text, _LIBRARIES), _text(*_SCRIPTS)]
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    runs = sum(len(group.trials) for group in groups.values())
    data = json.dumps(chart_data(groups), separators=(",", ":"), allow_nan=False)
    return Template(_text(_ASSETS / "page.html")).substitute(
        title=escape(title),
        count=counted(runs, "run") + (f" in {counted(len(groups), 'group')}" if runs > len(groups) else ""),
        summary=_summary(groups),
        settings=_settings(groups),
        runs=_runs(groups),
        data=data.replace("<", "\\u003c"),  # so that no name can close the element
        style=_text(_CHARTS / "charts.css", _ASSETS / "page.css"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
        script_digests=" ".join(f"'sha256-{digest}'" for digest in digests),
    )


def _text(*paths: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def _summary(groups: Mapping[str, Group]) -> str:
    columns = columns_for(list(groups.values()))
    rows = []
    for group in groups.values():
        mishaps = group.mishaps and f' <span class="mishap">{group.mishaps}</span>'
        seeds = f'<td data-value="{len(group.trials)}">{len(group.trials)}{mishaps}</td>'
        rows.append(seeds + "".join(_figure(column, group, groups.values()) for column in columns))
    table = _table(["seeds", *(column.title for column in columns)], enumerate(groups), rows, "figures")
    runs = [trial.settings for group in groups.values() for trial in group.trials]
    seeded = any(run["command"] == "simulate" and run.get("privacy.clip.kind") for run in runs)
    return table + f"<p>Whatever ε is, {escape(SEEDED_NOISE)}.</p>" * seeded


def _figure(column: Column, group: Group, rivals: Iterable[Group]) -> str:
    if column.key not in group.figures:
        return _cell(column.text(group))
    mean, text = group.figures[column.key][0], re.sub(r"± \S+", r"<small>\g<0></small>", column.text(group))
    means = [rival.figures[column.key][0] for rival in rivals if column.key in rival.figures]
    best = {"accuracy": max, "loss": min}.get(column.key.rpartition("_")[2])
    if best and differ(means) and mean == best(means):
        text = f"<b>{text}</b>"
    return f'<td data-value="{mean:.6g}">{text}</td>'


def _settings(groups: Mapping[str, Group]) -> str:
    settings = settings_of(list(groups.values()))
    varied = {key: values for key, values in settings.items() if differ(values)}
    rows = [
        "".join(_cell("–" if value is None else setting_text(value)) for value in values)
        for values in zip(*varied.values(), strict=True)
    ]
    shared = "".join(
        f"<dt>{escape(key)}</dt><dd>{escape(setting_text(values[0]))}</dd>"
        for key, values in settings.items()
        if key not in varied
    )
    table = _table(varied, enumerate(groups), rows, "differences") if varied else ""
    return f"{table}<details><summary>The same in every run</summary><dl>{shared}</dl></details>"


def _runs(groups: Mapping[str, Group]) -> str:
    names, rows = [], []
    for at, group in enumerate(groups.values()):
        for trial in group.trials:
            progress = f"{len(trial.metrics)} of {trial.settings['rounds']}"
            cells = [trial.seed, progress, trial.status, trial.reason or ""]
            names.append((at, trial.name))
            rows.append("".join(map(_cell, cells)))
    return _table(["seed", "rounds", "status", "reason"], names, rows, "runs")


def _table(titles: Iterable[str], names: Iterable[tuple[int, str]], rows: list[str], id: str) -> str:
    """An HTML table. `names` gives each row's group number and heading, and `rows` its other cells."""
    head = "".join(f'<th scope="col">{escape(title)}</th>' for title in ["name", *titles])
    body = "".join(
        f'<tr data-group="{at}"><th scope="row">{escape(name)}</th>{row}</tr>\n'
        for (at, name), row in zip(names, rows, strict=True)
    )
    return f'<div class="wide"><table id="{id}"><thead><tr>{head}</thead><tbody>{body}</table></div>'


def _cell(value: object) -> str:
    return f"<td>{escape(str(value))}</td>"
