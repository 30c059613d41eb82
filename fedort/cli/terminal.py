"""All of the commands' output. Control characters are escaped, so that the terminal never acts on them."""

import io
import json
import logging
import re
import sys
import time
import warnings
from typing import TextIO

from fedort.core.system import system
from fedort.core.text import duration, escaped, moment

_QUIET_SECONDS = 60.0, 3600.0  # the first and the longest time for which a warning is not repeated
_MOST_REMEMBERED = 10_000

_log_format: str | None = None  # of a command that runs for long


def say(*lines: object) -> None:
    """Print results on stdout, one line for each argument."""
    _print([escaped(str(line)) for line in lines], sys.stdout)


def tell(*lines: object, level: str = "info") -> None:
    """Print messages on stderr. It is looked up each time, since the progress bar redirects it."""
    _print([_line(escaped(str(line)), level) for line in lines], sys.stderr)


def set_up() -> None:
    """Send logs and warnings through `tell`, and escape what the terminal's encoding lacks."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=system.OUTPUT_ENCODING, errors="backslashreplace")
    logger = logging.getLogger("fedort")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    warnings.showwarning = _show_warning


def keep_a_log(form: str) -> None:
    """From now on, write messages as "text", "json" or "plain", and hold back repeated warnings."""
    global _log_format
    _log_format = form
    for handler in logging.getLogger("fedort").handlers:
        handler.addFilter(Repeats())


def has_room_for_a_bar() -> bool:
    return sys.stderr.isatty() and _log_format != "json"


class Repeats(logging.Filter):
    """Lets a warning through at doubling intervals, with its count. Rounds' numbers make no difference."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[str, tuple[float, float, int]] = {}  # when it was shown, the pause, and those held

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        key, now = re.sub(r"round \d+", "round", message := record.getMessage()), record.created
        first, longest = _QUIET_SECONDS
        shown, pause, held = self._seen.pop(key, (now, 0, 0))
        if now < shown + pause:
            self._seen[key] = shown, pause, held + 1
            return False
        self._seen[key] = now, min(2 * pause, longest) if held else first, 0
        if len(self._seen) > _MOST_REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if held:
            record.msg, record.args = f"{message} ({held + 1} times in {duration(now - shown)})", ()
        return True


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell(record.getMessage(), level=record.levelname.lower())


def _print(lines: list[str], stream: TextIO) -> None:
    try:
        print(*lines, sep="\n", file=stream, flush=True)
    except OSError as error:
        if error.errno == system.CLOSED_PIPE:
            raise BrokenPipeError from None
        raise


def _line(message: str, level: str) -> str:
    """A "fatal" message is the command's last word, and stands bare."""
    if _log_format == "json":
        return json.dumps({"time": moment(time.time()), "level": level, "message": message})
    if level == "fatal":
        return message
    return f"{moment(time.time())} " * (_log_format == "text") + f"{level}: " * (level != "info") + message


def _show_warning(
    message: object, category: type, filename: str, lineno: int, file: object = None, line: object = None
) -> None:
    tell(f"{filename}, line {lineno}: {category.__name__}: {message}", level="warning")
