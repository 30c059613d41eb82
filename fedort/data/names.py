"""Comparing and quoting the names of columns, classes and clients, however they are spelled."""

import unicodedata

_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200c\u200d\u200e\u200f\u2060\ufeff\u00ad"))


def tidy(text: str) -> str:
    """Remove invisible differences: Unicode forms, zero-width characters and extra spaces."""
    return " ".join(unicodedata.normalize("NFC", text).translate(_INVISIBLE).split())


def normalise(name: str) -> str:
    """A name's key for comparisons that ignore spacing and letter case."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold()


def quoted(cell: str) -> str:
    """Quote a cell for a message, shortened and on one line."""
    return repr(cell if len(cell) <= 40 else cell[:40] + "...")
