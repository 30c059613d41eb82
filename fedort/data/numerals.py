"""Numbers as people write them: 1234.5, 1234,5, 1,234.5, 1.234,5 or 1 234,5."""

import math
import re
from collections.abc import Iterable

import numpy as np

from fedort.core.arrays import Array

SEPARATOR = "\0"  # between the cells of a block, which is far smaller than a list of them
MISSING = frozenset(["", "na", "n/a", "#n/a", "#na", "<na>", "nan", "-nan", "null", "none", "?", "\\n"])
TRUTH = {"false": 0.0, "true": 1.0}

_GAPS = " '\u2019\u00a0\u202f\u2009"  # what else stands between thousands
_FULL_WIDTH = str.maketrans("\uff0b\uff0c\uff0d\uff0e", "+,-.")  # as East Asian keyboards type them
_OTHER = {".": ",", ",": "."}
_EITHER = r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}"  # 1,234 is a thousand or so, or one and a bit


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


def parse(cell: str, mark: str = ".") -> float | None:
    """NaN for a missing value, and None for anything else that is not a number."""
    cell = cell.strip().translate(_FULL_WIDTH)
    if _NUMBER[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    return math.nan if cell.lower() in MISSING else TRUTH.get(cell.lower())


def plain(cell: str, mark: str) -> str:
    """A number with a decimal point and no groups. Any other cell stays as it is."""
    return cell.translate(_PLAIN[mark]) if _NUMBER[mark].fullmatch(cell) else cell


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell.strip()) for pattern in _NUMBER.values())


def is_unclear(cell: str) -> bool:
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
    """The quick way, for a block of nothing but ungrouped finite numbers."""
    if _OTHER[mark] in block or "_" in block:
        return None
    cells = block.replace(mark, ".").split(SEPARATOR)
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
    return values if np.isfinite(values).all() else None
