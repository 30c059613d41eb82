"""Text for a terminal or a log: escaping its control characters, aligning columns, and writing times."""

import logging
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Any

# C0, DEL and C1; line separators and the controls of writing direction; and a file name's undecodable bytes.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    r"""The text as one line, with each control character written as Python writes it: \n, \x1b, \u202e."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    """The rows of a table as lines. `sides` has "<" or ">" for each column, to align it left or right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in rows]


def moment(seconds: float) -> str:
    """A time since 1970 as the local date and time, with its offset from UTC."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def duration(seconds: float) -> str:
    """A length of time in its largest unit that gives at least 2."""
    for unit, size in ("days", 86_400), ("h", 3600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"


def escape_log_records() -> None:
    """Escape every message that fedort logs. A logging filter would miss the child loggers."""
    make_record = logging.getLogRecordFactory()

    def make_escaped_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if str(record.name).startswith("fedort.") and _UNSAFE.search(message := record.getMessage()):
            record.msg, record.args = escaped(message), ()
        return record

    logging.setLogRecordFactory(make_escaped_record)
