"""Maps labels as they are written to class numbers that are the same at every site."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field
from fedort.data import numerals
from fedort.data.names import normalise, quoted, tidy


def class_count(field: Field) -> int | None:
    """How many classes a target has, if it holds one label for each example."""
    single = field.target and all(size == 1 for size in field.shape)
    return field.high + 1 if single and field.high is not None else None


def number_of(label: object) -> float | None:
    """The finite number that a label spells, or None."""
    for mark in ".,":
        if (value := numerals.parse(str(label), mark)) is not None and math.isfinite(value):
            return int(value) if value.is_integer() else value
    return None


@lru_cache(2**16, typed=True)  # a streamed batch asks for every class again
def key_of(label: object) -> str:
    """A label's key for comparisons that ignore spacing, letter case and the spelling of a number."""
    number = number_of(label)
    return normalise(str(label)) if number is None else str(number)


def is_missing(label: str) -> bool:
    """Whether a label is empty, or a mark such as NA."""
    return label.lower() in numerals.MISSING


def is_ignored(label: str, field: Field) -> bool:
    """Whether a label is the number that the loss ignores."""
    return field.ignored is not None and number_of(label) == field.ignored


def in_order(labels: Iterable[str]) -> list[str]:
    """Sort labels: numbers by value first, and then words."""
    return sorted(labels, key=lambda label: ((n := number_of(label)) is None, n or 0, key_of(label), label))


def misspelt(labels: Iterable[object]) -> dict[str, str]:
    """The labels that are another one with a full stop or quotes added, each with that other."""
    names = in_order(set(map(str, labels)))
    return {name: bare for name in names if (bare := name.rstrip(".").strip("'\"")) != name and bare in names}


@dataclass(frozen=True)
class Labels:
    """A dictionary-encoded column: its distinct `names`, and each row's index among them in `codes`."""

    names: list[str]
    codes: Array
    error: Callable[[int, str], InputError]  # for a row and a cause

    @classmethod
    def of(cls, labels: Iterable[str], error: Callable[[int, str], InputError]) -> Self:
        rows = list(labels)
        seen = {label: code for code, label in enumerate(dict.fromkeys(rows))}
        codes = np.fromiter(map(seen.__getitem__, rows), np.int64, len(rows))
        return cls(list(seen), codes, error)

    def select(self, rows: Array) -> "Labels":
        is_present = np.bincount(chosen := self.codes[rows], minlength=len(self.names)) > 0
        present, codes = np.flatnonzero(is_present), (is_present.cumsum() - 1)[chosen]
        return Labels([self.names[at] for at in present], codes, lambda row, why: self.error(rows[row], why))

    def named(self, own: list[str], classes: Sequence[object] | None) -> "Labels":
        """Replace class numbers by a dataset's `own` class names, if `classes` uses such names too.

        A dataset numbers only the classes that it has, so its numbers may mean nothing elsewhere.
        """
        if not classes or all(at is None for at in replace(self, names=own).find(classes)):
            return self
        numbers = self.find(range(len(own)))
        return replace(
            self, names=[n if at is None else own[at] for n, at in zip(self.names, numbers, strict=True)]
        )

    def relabelled(self, changes: Mapping[str, object] | None) -> "Labels":
        """Replace the labels that `changes` has by their new ones."""
        if not changes:
            return self
        new, found = list(changes.values()), self.find(list(changes))
        return replace(
            self, names=[n if at is None else str(new[at]) for n, at in zip(self.names, found, strict=True)]
        )

    def find(self, classes: Sequence[object], missing: int | None = None) -> list[int | None]:
        """Each distinct label's index in `classes`, or None. The closest spelling wins.

        A label that is no class, and is empty or a mark such as NA, gets `missing`.
        """
        exact = {tidy(str(name)): at for at, name in enumerate(classes)}
        keys = [key_of(name) for name in classes]
        loose = {key: at for at, key in enumerate(keys)}
        for at, key in enumerate(keys):
            if loose.get(key, at) != at:  # such as the classes "a" and "A"
                del loose[key]
        found = ((name, exact.get(tidy(name), loose.get(key_of(name)))) for name in self.names)
        return [missing if at is None and is_missing(name) else at for name, at in found]

    def missing(self, classes: Sequence[object]) -> Array:
        """Whether each row is empty, or has a mark such as NA that is none of the classes."""
        marks = [at for at, name in enumerate(self.names) if is_missing(name)]
        found = replace(self, names=[self.names[at] for at in marks]).find(classes)
        return np.isin(self.codes, [at for at, place in zip(marks, found, strict=True) if place is None])

    def numbered(self, classes: Sequence[object] | None, field: Field) -> Array:
        """Each row's class number. Without `classes`, the labels must be those numbers already."""
        count = 0 if field.high is None else field.high + 1
        found = self.find(range(count) if classes is None else classes)
        for code, name in enumerate(self.names):
            if found[code] is None and is_ignored(name, field):
                found[code] = field.ignored
        if classes is None:
            advice = f"is not a class number from 0 to {count - 1}; name the classes in data.classes"
        else:
            advice = f"is not one of data.classes: {listing(classes, 16)}"
        return self.require(found, advice)

    def require(self, found: Sequence[int | None], advice: str) -> Array:
        """Map each row through `found`. The first label without a match raises an error with `advice`."""
        if unknown := [code for code, place in enumerate(found) if place is None]:
            row = int(np.isin(self.codes, unknown).argmax())
            name = self.names[self.codes[row]]
            raise self.error(row, f"{quoted(name)} {advice}" if name else "the cell is empty")
        return np.array(found, np.int64)[self.codes]
