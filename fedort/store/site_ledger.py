"""A site's privacy ledger: what its DP-SGD has released, in every run that it has taken part in."""

import hashlib
from pathlib import Path

import msgspec

from fedort.core.system import system
from fedort.store.documents import read_document, write_document
from fedort.store.tensors import FORMAT

LEDGER = "ledger"
Releases = tuple[float, float, int]  # a noise multiplier, a sampling rate, and a number of steps


class Account(msgspec.Struct, frozen=True):
    """One run's part of the ledger."""

    run: str
    releases: tuple[Releases, ...] = ()
    last_round: int = -1  # 0 is the measuring of the features
    last: Releases | None = None  # that round's
    format: int = FORMAT


class SiteLedger:
    """A folder with a file for each run, so that two runs at once never write the same one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def accounts(self) -> list[Account]:
        return [read_document(path, Account, FORMAT, LEDGER) for path in sorted(self.folder.glob("*.json"))]

    def read(self, run: str) -> Account:
        return (
            read_document(path, Account, FORMAT, LEDGER)
            if (path := self._path(run)).exists()
            else Account(run)
        )

    def write(self, account: Account) -> None:
        if not self.folder.is_dir():
            self.folder.mkdir(parents=True)
            system.sync(self.folder.parent)
        write_document(self._path(account.run), account)

    def _path(self, run: str) -> Path:
        return self.folder / f"{hashlib.sha256(run.encode()).hexdigest()[:24]}.json"
