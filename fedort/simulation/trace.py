"""Reads `fleet.trace`: a table of measured devices, their traits and the times when they are online."""

import hashlib
import math
from dataclasses import dataclass, field
from pathlib import Path

from fedort.config.settings.fleet import CHANCES, RATES, FleetSettings
from fedort.core.errors import InputError, listing, suggestion
from fedort.data.formats.tables.delimited import read_columns
from fedort.data.formats.tables.table import Table
from fedort.data.partition.population import Population

Windows = list[tuple[float, float]]

_ONLINE = ("online_from", "online_until")
_COLUMNS = ("client", "device", *RATES, *CHANCES, *_ONLINE)


@dataclass
class Device:
    """One traced device's traits, and the windows in which it is online."""

    traits: dict[str, float] = field(default_factory=dict)
    windows: Windows = field(default_factory=list)


class FleetTrace:
    """Assigns traced devices to clients: by the `client` column, or else to the clients in turn."""

    def __init__(self, path: Path, population: Population, settings: FleetSettings) -> None:
        table = read_columns(path, settings)
        _check_columns(table)
        self._population = population
        self._by_client = "client" in table
        key = "client" if self._by_client else "device"
        names = table.text(key) if key in table else [str(row) for row in range(len(table))]
        self._named = _devices(table, names, key, settings.period or math.inf)
        self._devices = list(self._named.values())
        if self._by_client and (missing := [c for c in population.clients if c not in self._named]):
            raise InputError(
                f"{path}: no row is for client {listing(missing, 3)}; to deal the rows to the clients in "
                "turn, name the column device"
            )
        self.length = max((end for device in self._devices for _, end in device.windows), default=0.0)
        self.has_absences = bool(self.length) or "availability" in table
        content = sorted(self._named.items()) if self._by_client else self._devices
        self.digest = hashlib.sha256(repr(content).encode()).hexdigest()

    def device_of(self, client: str) -> Device:
        if self._by_client:
            return self._named[client]
        return self._devices[self._population.position(client) % len(self._devices)]


def _check_columns(table: Table) -> None:
    known = {table.heading(name) for name in _COLUMNS if name in table}
    for heading in table.headings:
        if heading not in known:
            raise InputError(f"{table.source}: unknown column {heading}; {suggestion(heading, _COLUMNS)}")
    if not len(table):
        raise InputError(f"{table.source}: the trace has no rows")
    if sum(name in table for name in _ONLINE) == 1:
        raise InputError(f"{table.source}: a trace has both online_from and online_until, or neither")


def _devices(table: Table, names: list[str], key: str, period: float) -> dict[str, Device]:
    devices = {name: Device() for name in names}
    if "" in devices:
        raise table.error(names.index(""), key, "the cell is empty")
    for trait in (name for name in (*RATES, *CHANCES) if name in table):
        for row, value in enumerate(table.numbers(trait, allow_empty=True).tolist()):
            if math.isnan(value):  # left to the [fleet] table
                continue
            if not (value > 0 if trait in RATES else 0 <= value <= 1):
                raise table.error(
                    row, trait, f"{value:g} is not {'above 0' if trait in RATES else 'from 0 to 1'}"
                )
            if devices[names[row]].traits.setdefault(trait, value) != value:
                raise table.error(row, trait, f"an earlier row gives {names[row]} another {trait}")
    if _ONLINE[0] in table:
        starts, ends = (table.numbers(name, allow_empty=True).tolist() for name in _ONLINE)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if 0 <= start < end <= period:
                devices[names[row]].windows.append((start, end))
            elif not (math.isnan(start) and math.isnan(end)):
                raise table.error(
                    row, _ONLINE[1], "a window needs 0 ≤ online_from < online_until ≤ fleet.period"
                )
    for device in devices.values():
        device.windows = _merged(device.windows)
    return devices


def _merged(windows: Windows) -> Windows:
    merged: Windows = []
    for start, end in sorted(windows):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged
