"""All of the commands' output. Control characters are escaped, so that the terminal never acts on them."""

import io
import logging
import sys
import warnings

from fedort.core.text import escaped


def say(*lines: object) -> None:
    """Print results on stdout, one line for each argument."""
    print(*(escaped(str(line)) for line in lines), sep="\n", flush=True)


def tell(*lines: object) -> None:
    """Print messages on stderr. It is looked up each time, since the progress bar redirects it."""
    print(*(escaped(str(line)) for line in lines), sep="\n", file=sys.stderr, flush=True)


def set_up() -> None:
    """Send logs and warnings through `tell`, and escape what the terminal's encoding lacks."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # stderr does so already
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("fedort")
    logger.handlers = [_Handler()]
    logger.setLevel(logging.INFO)
    warnings.showwarning = _show_warning


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tell("warning: " * (record.levelno >= logging.WARNING) + record.getMessage())


def _show_warning(
    message: object, category: type, filename: str, lineno: int, file: object = None, line: object = None
) -> None:
    tell(f"warning: {filename}, line {lineno}: {category.__name__}: {message}")
