"""What `fedort inspect` prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table

from fedort.cli import guarantees, records
from fedort.cli.progress import scores
from fedort.cli.terminal import say
from fedort.config.validation import flatten
from fedort.core.errors import InputError, listing, shape_text
from fedort.core.text import escaped, moment
from fedort.reporting.text import setting_text
from fedort.store.bundle import Bundle, is_bundle
from fedort.store.operations import read_operations
from fedort.store.run import BUNDLE, Run, is_run, read_header
from fedort.wire.job import Job

Facts = dict[str, Any]

# The keys that --json promises to programs. The files' other keys are internal.
_OF_A_RUN = ("format", "id", "driver", "experiment", "schema", "versions", "steered")
_OF_A_SERVER = ("sites", "incidents", "restarts", "traffic")
_OF_A_BUNDLE = (
    "format",
    "manifest",
    "signature",
    "settings",
    "tensors",
    "rewrites",
    "guesses",
    "not_portable",
    "files",
)


def facts_of(folder: Path, overrides: Mapping[str, Any] | None = None) -> Facts:
    """All that `fedort inspect --json` prints of a bundle, a run, a client's state or an experiment."""
    if folder.suffix.lower() == ".toml" and not folder.is_dir():
        return {
            "kind": "experiment",
            "file": str(folder),
            "privacy": guarantees.of_experiment(folder, overrides or {}),
        }
    if overrides:
        raise InputError(f"{folder}: --set changes only an experiment's file")
    if is_bundle(folder):
        return {"kind": "bundle", "folder": str(folder)} | _bundle_facts(Bundle.open(folder).verify())
    if records.is_client_state(folder):
        return records.client_facts(folder) | {"privacy": guarantees.of_site(folder)}
    if not is_run(folder):
        lacks = "neither a bundle nor a run, since it has no bundle.json or run.json"
        cause = lacks if folder.exists() else "No such file or directory"
        hint = (
            f"; to see how it would train, run: fedort prepare {folder} -o BUNDLE" if folder.is_file() else ""
        )
        raise InputError(f"{folder}: {cause}{hint}")
    run = Run(folder)
    return {
        "kind": "run",
        "folder": str(folder),
        **_chosen(read_header(folder), _OF_A_RUN),
        **_chosen(read_operations(folder), _OF_A_SERVER),
        "kept_rounds": run.kept_rounds,
        "metrics": (metrics := run.metrics),
        "privacy": guarantees.of_run(read_header(folder), metrics),
        "bundle": _bundle_facts(Bundle.open(folder / BUNDLE)),
    }


def bundle_summary(folder: Path) -> str:
    """One line on a bundle's size."""
    return f"{folder}: {_size(_bundle_facts(Bundle.open(folder)))}"


def show(facts: Facts) -> None:
    """Print the facts as tables."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000  # never fold a line that a program may search
    privacy = list((facts.get("privacy") or {}).items())
    if facts["kind"] == "experiment":
        say(
            f"{facts['file']}: "
            + ("what a deployment would guarantee" if privacy else "no differential privacy")
        )
        _table(console, "Privacy", privacy)
        return
    if facts["kind"] == "client":
        say(f"{facts['folder']}: a client's state, with a record of {len(facts['runs'])} runs")
        for run in facts["runs"]:
            _table(console, escaped(str(msgspec.convert(run["job"], Job))), records.client_rows(run))
        _table(console, "Privacy spent", privacy)
        return
    if facts["kind"] == "run":
        metrics, experiment = facts["metrics"], flatten(facts["experiment"])
        say(
            f"{facts['folder']}: {len(metrics)} of {experiment['rounds']} rounds, by fedort {facts['driver']}"
        )
        _table(console, "Privacy", privacy)
        _table(console, "Settings", [(k, setting_text(v)) for k, v in experiment.items() if v is not None])
        _table(
            console, "Last rounds", [(m["round"], f"{m['clients']} clients", scores(m)) for m in metrics[-5:]]
        )
        steered = [(moment(e["time"]), setting_text(c)) for e in facts["steered"] for c in e["changes"]]
        _table(console, "Steered", steered)
        _table(console, "Sites", records.site_rows(facts["sites"]))
        _table(console, "Schema", [(key, _brief(value)) for key, value in facts["schema"].items()])
        _table(console, "Versions", list(facts["versions"].items()))
        say()
    _show_bundle(console, facts.get("bundle", facts))


def _chosen(document: msgspec.Struct, keys: tuple[str, ...]) -> Facts:
    return {key: msgspec.to_builtins(getattr(document, key)) for key in keys}


def _bundle_facts(bundle: Bundle) -> Facts:
    manifest = bundle.manifest
    facts = _chosen(bundle.index, _OF_A_BUNDLE)
    facts["manifest"] |= {
        "digest": manifest.digest,
        "size": manifest.size,
        "trainable_size": manifest.trainable_size,
    }
    return facts | {"digest": bundle.digest}


def _size(bundle: Facts) -> str:
    manifest = bundle["manifest"]
    return (
        f"{manifest['trainable_size']:,} trainable values in {len(manifest['parameters'])} parameters; "
        f"{4 * manifest['size']:,} bytes each way for each client and round, uncompressed"
    )


def _show_bundle(console: Console, bundle: Facts) -> None:
    say(f"Model: {_size(bundle)}")
    fields = [
        (
            f["name"],
            f["dtype"],
            shape_text(["N", *f["shape"]]),
            f"{f['low']} to {f['high']}" if "high" in f else "",
        )
        for f in bundle["signature"]
    ]
    why_not = bundle["not_portable"]
    _table(console, "Engines", [("training", "yes"), ("portable", f"no: {why_not}" if why_not else "yes")])
    _table(console, "Data", fields)
    _table(
        console,
        "Tensors",
        [
            (t["name"], shape_text(t["shape"]), t["role"] + " (guessed)" * t["guessed"], t["reason"])
            for t in bundle["tensors"]
        ],
    )
    _table(console, "Rewritten", [(f"{count} x", what) for what, count in bundle["rewrites"].items()])
    _table(console, "Guesses", [(guess,) for guess in bundle["guesses"]])


def _brief(value: Any) -> str:
    if not isinstance(value, tuple):
        return setting_text(value)
    return listing((f"{entry:g}" if isinstance(entry, float) else _entry(entry) for entry in value), 40)


def _entry(value: Any) -> Any:
    return setting_text(value) if isinstance(value, dict) else value


def _table(console: Console, title: str, rows: list[tuple[Any, ...]]) -> None:
    if rows:
        table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
        for _ in rows[0]:
            table.add_column(overflow="fold")
        for row in rows:
            table.add_row(*(escaped(str(cell)) for cell in row))
        console.print(f"\n{title}", style="bold")
        console.print(table)
