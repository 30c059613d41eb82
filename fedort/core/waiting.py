"""Waits that Ctrl-C can end. On Windows it does not interrupt a wait for a lock, so these wait in slices."""

import math
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.5


def in_slices(wait: Callable[[float], object], timeout: float | None = None) -> None:
    """Call a function such as `Event.wait`, until it returns a true value or the time is up."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while (left := deadline - time.monotonic()) > 0 and not wait(min(left, _SLICE_SECONDS)):
        pass


def result_of(future: futures.Future[T], timeout: float | None = None) -> T:
    """As `future.result(timeout)`."""
    in_slices(lambda seconds: futures.wait([future], seconds).done, timeout)
    return future.result(0)
