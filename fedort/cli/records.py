"""What the commands show of a client's record, and of a served run's sites."""

from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from fedort.client.state import HEADER
from fedort.core.errors import InputError, listing
from fedort.core.text import moment
from fedort.store.site_record import RunRecord, SiteRecord
from fedort.wire.job import Job

Facts = dict[str, Any]
Rows = list[tuple[Any, ...]]
_MOST_SITES = 100


def is_client_state(folder: Path) -> bool:
    return (folder / HEADER).is_file()


def open_record(folder: Path) -> SiteRecord:
    if not is_client_state(folder):
        raise InputError(f"{folder}: not a client's --state-dir, since it has no {HEADER}")
    return SiteRecord(folder)


def terms_of(run: RunRecord) -> list[str]:
    """What a site should know before it approves a job."""
    job = msgspec.convert(run.job, Job)
    lines = [f"{job}, from {run.server}"]
    lines += [f"It reads the columns {listing(job.columns, 200)}"] * bool(job.columns)
    return lines + [f"Each update has {job.parameters or 0:,} values"] * bool(
        job.parameters and job.kind == "train"
    )


def client_facts(folder: Path) -> Facts:
    record = open_record(folder)
    shown = ("server", "job", "terms", "standing", "reason", "first_seen", "changed")
    runs = [
        {key: getattr(run, key) for key in shown}
        | {"approved": record.approval(run.terms), "sent": record.sent(run)}
        for run in record.runs()
    ]
    return {"kind": "client", "folder": str(folder), "runs": runs}


def client_rows(run: Facts) -> Rows:
    """One run of a client's record."""
    kinds = Counter((line["kind"], line.get("form", "plain")) for line in run["sent"])
    names = {"train": "updates", "evaluate": "scores"}
    sent = [
        f"{n} x {names.get(kind, 'the sums of its features')} ({form})" for (kind, form), n in kinds.items()
    ]
    size = sum(line.get("bytes", 0) for line in run["sent"])
    return [
        ("server", run["server"]),
        ("key", run["terms"]),
        ("first seen", moment(run["first_seen"])),
        (run["standing"], moment(run["changed"]) + f": {run['reason']}" * bool(run["reason"])),
        ("sent", f"{', '.join(sent)}; {size:,} bytes of vectors" if sent else "nothing"),
    ]


def site_rows(sites: dict[str, Facts]) -> Rows:
    """A served run's sites: all of a few, or else those that failed or were late most often."""
    worst = sorted(sites, key=lambda name: -sites[name]["failed"] - sites[name]["late"])[:_MOST_SITES]
    counts = ("invited", "counted", "late", "failed")
    rows: Rows = [("site", *counts, "last heard", "last failure", "absence")] * bool(sites)
    for name in sorted(worst):
        site = sites[name]
        heard = moment(site["last_heard"]) if site["last_heard"] else "never"
        rows.append((name, *(site[key] for key in counts), heard, site["last_failure"], site["absence"]))
    return rows
