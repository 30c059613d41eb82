"""The report as one HTML document. Its script draws the charts."""

import base64
import hashlib
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path
from string import Template

from fedort.reporting import tables
from fedort.reporting.charts import chart_data
from fedort.reporting.figures import Group
from fedort.reporting.text import counted

_ASSETS = Path(__file__).with_name("assets")
_CHARTS = Path(__file__).parents[1] / "charts"
_LIBRARIES = (_CHARTS / "vendor/chart.umd.min.js", _CHARTS / "vendor/chartjs-plugin-zoom.min.js")
_SCRIPTS = (
    _CHARTS / "charts.js",
    _CHARTS / "saving.js",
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
        summary=tables.summary(groups),
        client_scores=tables.client_scores(groups),
        baselines=tables.baselines(groups),
        confusion=tables.confusion(groups),
        settings=tables.settings(groups),
        runs=tables.runs(groups),
        data=data.replace("<", "\\u003c"),  # so that no name can close the element
        style=_text(_CHARTS / "charts.css", _ASSETS / "page.css"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
        script_digests=" ".join(f"'sha256-{digest}'" for digest in digests),
    )


def _text(*paths: Path) -> str:
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)
