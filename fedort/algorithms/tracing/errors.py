"""Mistakes in traced Python, reported with the line that made them."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fedort.core.errors import FedortError, InputError

_LIBRARIES = (str(Path(__file__).parents[2]), str(Path(np.__file__).parent), "<frozen")


class TraceError(Exception):
    """Python that cannot be traced. The message says what to write instead."""


class UnknownName(TraceError, KeyError):
    """No tensor or value has this name."""

    __str__ = TraceError.__str__  # KeyError's would quote the message


class UnknownAttribute(TraceError, AttributeError):
    """A traced value, or the client, has no such attribute."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Turn a failure in traced Python into one message, with the user's innermost line."""
    try:
        yield
    except (FedortError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [f for f in frames[1:] if not f.filename.startswith(_LIBRARIES)]
        cause = str(error) if isinstance(error, TraceError) else f"{type(error).__name__}: {error}"
        if theirs:
            line = theirs[-1]
            quoted = f", at `{line.line}`" if line.line else ""
            subject = f"{line.filename}, line {line.lineno}, in {subject}{quoted}"
        raise InputError(f"{subject}: {cause}") from error
