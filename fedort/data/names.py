"""Comparing and quoting the names of columns, classes and clients, however they are spelled."""

import unicodedata

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\u00ad"))


def tidy(text: str) -> str:
    """Text without the differences that nobody can see."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def normalise(name: str) -> str:
    """What is left of a name once spacing and letter case are set aside."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold()


def quoted(cell: str) -> str:
    """A cell for a message: short, and on one line."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")
