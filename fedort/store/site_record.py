"""A device's record of the runs that it was offered, what it decided, and what it sent."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

from fedort.core.system import system
from fedort.store.documents import read_document, write_document
from fedort.store.tensors import FORMAT

Standing = Literal["awaiting approval", "declined", "joined", "complete", "stopped"]
RECORD = "record"


class RunRecord(msgspec.Struct, kw_only=True):
    """One run, as a device saw it. Times are in seconds since 1970."""

    format: int = FORMAT
    key: str  # the name of its files
    server: str
    job: dict[str, Any]  # the terms that the server last stated
    terms: str  # a digest of those and of the model, which is what a site approves
    standing: Standing = "joined"
    reason: str = ""
    first_seen: float
    changed: float
    is_over: bool = False
    has_state: bool = False  # whether the device may hold state of this run
    noisy_round: int = 0  # the last for which it drew its own noise,
    precision: float = 0.0  # and the sum of 1/σ² over those rounds, from which its ε follows
    last_precision: float = 0.0  # that round's part of it


class SiteRecord:
    """The folder `record`: KEY.json for each run, KEY.jsonl for what was sent, and TERMS.approval."""

    def __init__(self, state_folder: Path, is_durable: bool = True) -> None:
        self._folder, self._is_durable = state_folder / RECORD, is_durable

    def runs(self) -> list[RunRecord]:
        """Every run, the one that changed last at the end."""
        found = (read_document(path, RunRecord, FORMAT, "record") for path in self._folder.glob("*.json"))
        return sorted(found, key=lambda run: run.changed)

    def write(self, run: RunRecord) -> None:
        self._folder.mkdir(exist_ok=True)
        write_document(self._folder / f"{run.key}.json", run)

    def last_active(self, run: RunRecord) -> float:
        path = self._sent_path(run)
        return max(run.changed, path.stat().st_mtime if path.exists() else 0)

    def note_sent(self, run: RunRecord, line: dict[str, Any]) -> None:
        """Append a line. Call this before sending, so that nothing leaves without a record."""
        is_new = not (path := self._sent_path(run)).exists()
        with system.patiently(lambda: path.open("a+b")) as file:
            # A line that a crash has cut short is ended, so that it does not swallow this one.
            file.seek(max(0, file.tell() - 1))
            is_torn = file.read() not in (b"", b"\n")
            file.write(b"\n" * is_torn + msgspec.json.encode({"time": time.time()} | line) + b"\n")
            if self._is_durable:
                file.flush()
                system.flush(file.fileno())
        if is_new and self._is_durable:
            system.sync(self._folder)

    def sent(self, run: RunRecord) -> list[dict[str, Any]]:
        lines = []
        for text in path.read_bytes().splitlines() if (path := self._sent_path(run)).exists() else ():
            with suppress(ValueError):  # cut short by a crash, so it was not sent
                lines.append(json.loads(text))
        return lines

    def approval(self, terms: str) -> bool | None:
        """What the site has decided about these terms, if anything."""
        path = self._folder / f"{terms}.approval"
        return read_document(path, _Approval, FORMAT, "record").approved if path.exists() else None

    def decide(self, terms: str, approved: bool) -> None:
        write_document(self._folder / f"{terms}.approval", _Approval(approved, time.time()))

    def _sent_path(self, run: RunRecord) -> Path:
        return self._folder / f"{run.key}.jsonl"


class _Approval(msgspec.Struct):
    approved: bool
    time: float
    format: int = FORMAT
