"""Parses numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5.

Babel, pandas and Arrow all need to be told the locale or the decimal mark. Here the cells show it, and a
cell that could mean two numbers is refused.
"""

import math
import re
import struct
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
import orjson

from fedort.core.arrays import Array

SEPARATOR = "\0"  # joins cells into a block: one string, which is far smaller than a list of them
_EMPTY = ["", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "?", "\\n"]
_INFINITE = [sign + word for sign in ("", "+", "-") for word in ("inf", "infinity", "\u221e")]
# A spreadsheet's error values, in English and as German and French Excel write them.
_ERRORS = (
    "#div/0! #value! #ref! #name? #num! #null! #spill! #calc! #error! #nv #wert! #bezug! #zahl! #valeur!"
)
MISSING = frozenset([*_EMPTY, *_INFINITE, *_ERRORS.split()])
TRUTH = {"false": 0.0, "true": 1.0}

_GAPS = " '\u2019\u00a0\u202f\u2009"  # other thousands separators
_FULL_WIDTH = str.maketrans("\uff0b\uff0c\uff0d\uff0e", "+,-.")  # as East Asian keyboards type them
_OTHER = {".": ",", ",": "."}
_EITHER = r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 could be 1234 or 1.234


def _number(mark: str) -> str:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_OTHER[mark]}{_GAPS}]\d{{3}})+)"
    return rf"[-+\u2212]?(?:{whole}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER = {mark: re.compile(_number(mark)) for mark in _OTHER}
_PLAIN = {mark: str.maketrans(mark + "\u2212", ".-", _OTHER[mark] + _GAPS) for mark in _OTHER}
# A cell with a point or a comma in it that is a number under this decimal mark, and not under the other.
_PROOF = {
    mark: re.compile(rf"\0\s*+(?=[^\0.,]*+[.,])(?!{_EITHER}\s*\0){_number(mark)}\s*\0") for mark in _OTHER
}
_UNCLEAR = re.compile(_EITHER)
_NEGATIVE_ZERO = re.compile(rb"-0(?![\d.])")  # whose sign JSON drops


def parse(cell: str, mark: str = ".") -> float | None:
    """Parse a cell with this decimal mark. A missing value gives NaN, and anything but a number None."""
    cell = cell.strip().translate(_FULL_WIDTH)
    if _NUMBER[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    return math.nan if cell.lower() in MISSING else TRUTH.get(cell.lower())


def plain(cell: str, mark: str) -> str:
    """Rewrite a number with a decimal point and no thousands separators. Other cells stay as they are."""
    return cell.translate(_PLAIN[mark]) if _NUMBER[mark].fullmatch(cell) else cell


def is_number(cell: str) -> bool:
    """Whether a cell is a number with either decimal mark."""
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def is_unclear(cell: str) -> bool:
    """Whether a cell is like 1,234, where the comma could be a decimal mark or a thousands separator."""
    return bool(_UNCLEAR.fullmatch(cell.strip()))


def proven_mark(blocks: Iterable[str], mark: str) -> bool:
    """Whether some cell makes sense only with this decimal mark."""
    return any(
        # Without the mark itself, it takes two groups to prove anything: 1,234,567.
        (mark in block or re.search(rf"[{_OTHER[mark]}]\d{{3}}[{_OTHER[mark]}]", block))
        and _PROOF[mark].search(f"\0{block}\0")
        for block in blocks
    )


def parse_plain(block: str, mark: str) -> Array | None:
    """The fast path: parse a block of finite numbers without thousands separators, or return None."""
    if _OTHER[mark] in block or "_" in block:
        return None
    if (values := parse_block(block, mark)) is not None:
        return values
    cells = block.replace(mark, ".").split(SEPARATOR)
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None


def parse_block(block: str, mark: str) -> Array | None:
    return parse_json(as_json(f"{block}\0".encode(errors="replace"), SEPARATOR, mark))


def as_json(cells: bytes, separators: str, mark: str) -> bytearray:
    """Cells that each end in a separator, with JSON's comma and decimal point in place of their own."""
    swaps = bytes.maketrans(f"{_OTHER[mark]}{mark}{separators}".encode(), b"x." + b"," * len(separators))
    return bytearray(cells.translate(swaps))


def parse_json(cells: bytearray) -> Array | None:
    """Parse numbers that are written as JSON's are, as most are. Its parser is much quicker than `float`."""
    with suppress(ValueError, struct.error):
        numbers = orjson.loads(b"".join([b"[", cells, b"1]"]))
        values = np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))[:-1]
        if values.all() or not _NEGATIVE_ZERO.search(cells):
            return values
    return None
