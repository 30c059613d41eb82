"""Text for a terminal or a log: escaping the control characters in it, and aligning it in columns."""

import logging
import re
from collections.abc import Sequence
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


def escape_log_records() -> None:
    """Escape every message that fedort logs. A logging filter would miss the child loggers."""
    make_record = logging.getLogRecordFactory()

    def make_escaped_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if str(record.name).startswith("fedort.") and _UNSAFE.search(message := record.getMessage()):
            record.msg, record.args = escaped(message), ()
        return record

    logging.setLogRecordFactory(make_escaped_record)
