"""Notices when calls come faster than the server answers them, and spreads out those that can wait.

gRPC hands over one call at a time, and keeps the rest out of sight. So a backlog does not delay timers. It
shows in an event loop that never rests.
"""

import logging
import random
import selectors
import time
from typing import Any

from fedort.server.roster import CALLS_PER_SECOND

log = logging.getLogger(__name__)

_WINDOW_SECONDS = 1.0
_REST_SECONDS = 0.002  # a shorter wait is only gRPC's thread passing on the next call
_BUSY = 0.9
_CALM_SECONDS = 3.0  # after which an overload is over
_LONGEST_WAIT_SECONDS = 600.0


class IdleSelector(selectors.DefaultSelector):
    """A selector that adds up the time for which its event loop had nothing to do."""

    rested = 0.0

    def select(self, timeout: float | None = None) -> Any:
        began = time.perf_counter()  # on Windows, monotonic() moves in steps of 16 ms
        ready = super().select(timeout)
        if (waited := time.perf_counter() - began) > _REST_SECONDS:
            self.rested += waited
        return ready


class Load:
    """Judges the load from the calls of each second, and the time that the event loop rested in it."""

    def __init__(self, selector: IdleSelector) -> None:
        self._selector = selector
        self._began, self._rested, self._calls = time.monotonic(), selector.rested, 0
        self._overloaded_until = self._next_turn = 0.0

    @property
    def is_overloaded(self) -> bool:
        return time.monotonic() < self._overloaded_until

    def note_call(self, now: float) -> float:
        """Count a call. If that ends a window in which the server was overloaded, returns its length."""
        self._calls += 1
        if (window := now - self._began) < _WINDOW_SECONDS:
            return 0.0
        busy, rate = 1 - (self._selector.rested - self._rested) / window, self._calls / window
        self._began, self._rested, self._calls = now, self._selector.rested, 0
        if busy < _BUSY or rate <= CALLS_PER_SECOND:  # large transfers keep it busy too, and have limits
            return 0.0
        if not self.is_overloaded:
            log.warning(
                "the server is overloaded, so devices that no round needs are told to come back later"
            )
        self._overloaded_until = now + _CALM_SECONDS
        return window

    def next_turn(self, least: float) -> float:
        """In how many seconds a caller should come back, so that such calls arrive at an even, low rate."""
        now = time.monotonic()
        self._next_turn = min(max(self._next_turn, now) + 1 / CALLS_PER_SECOND, now + _LONGEST_WAIT_SECONDS)
        wait = self._next_turn - now
        return max(least, wait) if wait < _LONGEST_WAIT_SECONDS else random.uniform(least, wait)
