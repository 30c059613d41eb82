"""Assigns one source's rows to named clients, for both the simulator and `fedort partition`."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedort.config.settings import DataSettings, Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.examples import Examples
from fedort.data.names import normalise, tidy
from fedort.data.partition.schemes import BY_LABEL, group, partition
from fedort.data.schema.labels import Labels

DEFAULT_CLIENTS = 10
_MAX_ID_BYTES = 128


class Numbered(Sequence[str]):
    """The ids client-0, client-1 and so on, made on demand, and padded so that they sort by number."""

    def __init__(self, count: int) -> None:
        self._numbers, self._digits = range(count), len(str(count - 1))

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        return f"client-{self._numbers[at]:0{self._digits}}"


def deal(
    examples: Examples, schema: Schema, settings: DataSettings, count: int, classes: Array | None, seed: int
) -> dict[str, Array]:
    """Each client's row numbers, by its id. Only the order of the numbers in `classes` matters."""
    kind = settings.partition.kind
    if owner := settings.partition.column or (kind == "iid" and not settings.clients and examples.owner):
        return _by_column(examples, owner, schema, settings, count)
    if classes is None and kind in BY_LABEL:
        raise InputError(
            f"data.partition: {kind} goes by class or by a quantity, and these examples do not have one each"
        )
    labels = np.empty(count) if classes is None else classes
    try:
        parts = partition(settings.partition, labels, settings.clients or DEFAULT_CLIENTS, seed)
    except InputError as error:
        raise InputError(f"{examples.source}: {error}") from None
    if schema.window and kind not in BY_LABEL:  # each client gets one stretch of time
        parts = np.split(np.arange(count), np.cumsum([len(rows) for rows in parts])[:-1])
    parts = parts if examples.keeps_order and not schema.window else [np.sort(rows) for rows in parts]
    return dict(zip(Numbered(len(parts)), parts, strict=True))


def _by_column(
    examples: Examples, name: str, schema: Schema, settings: DataSettings, count: int
) -> dict[str, Array]:
    column = examples.column(name, schema)
    if len(column.codes) != count:
        raise InputError(f"{examples.source}: {name} must name one client for each of the {count} examples")
    clients, owners = _owners(column)
    if settings.clients not in (None, len(clients)):
        raise InputError(
            f"{examples.source}: {name} names {len(clients)} clients, but data.clients is {settings.clients}"
        )
    return dict(zip(clients, group(owners, np.arange(count)), strict=True))


def _owners(column: Labels) -> tuple[list[str], Array]:
    """The client ids in a column, and each row's index among them.

    Ids that differ only in case are one client, as they would be one file on many systems.
    """
    ids = [_as_id(name) for name in column.names]
    spelled = {normalise(name): name for name in sorted(ids, reverse=True)}
    clients = sorted(spelled.values())
    places = {client: at for at, client in enumerate(clients)}
    found = [places[spelled[normalise(i)]] if 0 < len(i.encode()) <= _MAX_ID_BYTES else None for i in ids]
    return clients, column.require(found, "is too long to name a client")


def _as_id(name: str) -> str:
    """Make a client id that is safe as a file's name, so that a written share keeps its simulated id."""
    name = re.sub(r"^(-?\d+)\.0+$", r"\1", tidy(name))
    return re.sub(r'^[.~=+@-]|[\0-\x1f\x7f%/\\:*?"<>|]|\.$', lambda unsafe: f"%{ord(unsafe[0]):02X}", name)
