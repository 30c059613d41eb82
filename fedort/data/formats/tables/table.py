"""The interface of a table with named columns, whichever format it came in."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedort.config.settings import DETECTED, TextFormat
from fedort.core.arrays import Array
from fedort.core.errors import InputError, suggestion
from fedort.data.names import normalise, quoted, tidy

_PANDAS_INDEX = re.compile(r"^(Unnamed: \d+(\.\d+)?|__index_level_\d+__)$")


USUAL_TARGETS = ("target", "label", "labels", "class", "y")
MAX_COLUMNS = 200_000


class FormatError(InputError):
    """A file cannot be read as it was taken to be saved. Stating its format may mend that."""


def key_named(name: str) -> str:
    return f"the experiment's {name} key (on a device, --{name})"


def loosen(name: str) -> str:
    return re.sub(r"[ _-]", "", normalise(name))


_SPELLINGS: tuple[Callable[[str], str], ...] = (tidy, normalise, loosen)  # the closest match wins


@dataclass(eq=False, repr=False)
class Table(ABC):
    """A table whose columns are looked up by name, in any spacing or letter case. Rows count from 0."""

    source: str
    header: Sequence[object]
    form: str  # how it was stored, in words
    stated: TextFormat = field(default=DETECTED, kw_only=True)  # what the user said of its format
    is_numbered: bool = field(default=False, kw_only=True)  # whether it has no names but 1, 2 and so on

    def __post_init__(self) -> None:
        self._headings = [_PANDAS_INDEX.sub("", tidy(str(heading))) for heading in self.header]
        self._positions: dict[tuple[int, str], list[int]] = defaultdict(list)
        for at, heading in enumerate(self._headings):
            for level, spell in enumerate(_SPELLINGS if heading else ()):
                self._positions[level, spell(heading)].append(at)

    @property
    def headings(self) -> list[str]:
        """The columns' names as they are written, without those of unnamed columns."""
        return [heading for heading in self._headings if heading]

    @property
    def names(self) -> list[str]:
        return [normalise(heading) for heading in self.headings]

    @property
    def unnamed(self) -> list[int]:
        """The numbers, from 1, of the columns without a name."""
        return [number for number, heading in enumerate(self._headings, 1) if not heading]

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def heading(self, name: str) -> str:
        """How this table spells a column's name."""
        return self._headings[self._position(name)]

    def text(self, name: str) -> list[str]:
        """A column's cells, without spaces around them."""
        return self._text(self._position(name))

    def first(self, name: str, count: int) -> list[str]:
        """A column's first few cells."""
        return self._first(self._position(name), count)

    def objects(self, name: str) -> list[Any]:
        """A column's cells as they are stored: as text, unless the format has lists and records."""
        return list(self.text(name))

    def holds_lists(self, name: str) -> bool:
        """Whether each of a column's cells is an array."""
        return False

    def numbers(self, name: str, *, allow_empty: bool = False) -> Array:
        """A column as finite float64.

        An empty cell, infinity or a mark such as NA is NaN, if that is allowed.
        A column of lists, which only some formats can hold, gives more than one axis.
        """
        values = self._numbers(self._position(name))
        if (empty := ~np.isfinite(values)).any():
            values[empty] = np.nan
            if not allow_empty:
                row = int(empty.reshape(len(self), -1).any(axis=1).argmax())
                cell = self.text(name)[row]
                raise self.error(
                    row, name, f"{quoted(cell)} is not a number" if cell else "the cell is empty"
                )
        return values

    def cells(self) -> list[tuple[str, list[str]]]:
        """Each named column as text, with numbers in the plain form that means the same in any file."""
        return [(heading, self._plain(at)) for at, heading in enumerate(self._headings) if heading]

    def error(self, row: int, name: str, cause: str) -> InputError:
        """An error that names a cell by its file, row and column."""
        return self._error(row, self._position(name), cause)

    def row_number(self, row: int) -> int:
        """A row's number in messages, which for a text table is the one that a spreadsheet shows."""
        return row

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _text(self, at: int) -> list[str]: ...

    @abstractmethod
    def _numbers(self, at: int) -> Array:
        """Parse a column, with NaN for a missing value. Anything else that is not a number raises."""

    def _first(self, at: int, count: int) -> list[str]:
        return self._text(at)[:count]

    def _plain(self, at: int) -> list[str]:
        return self._text(at)

    def _error(self, row: int, at: int, cause: str) -> InputError:
        return InputError(f"{self.source}: row {self.row_number(row)}, column {self._headings[at]}: {cause}")

    def _hint(self, name: str) -> str:
        return suggestion(name, self.names)

    def _matches(self, name: str) -> list[int]:
        found = (self._positions.get((level, spell(name))) for level, spell in enumerate(_SPELLINGS))
        return next(filter(None, found), [])

    def _position(self, name: str) -> int:
        matches = self._matches(name)
        if not matches:
            raise InputError(f"{self.source}: no column named {name}; {self._hint(name)}")
        if len(matches) > 1:
            first, second = matches[0] + 1, matches[1] + 1
            raise InputError(f"{self.source}: columns {first} and {second} are both named {name}; rename one")
        return matches[0]
