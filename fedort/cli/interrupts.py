"""Turns Ctrl-C and SIGTERM into KeyboardInterrupt, so that clean-up code runs."""

import signal
import sys

_AGAIN_SECONDS = 0.5


class Interrupts:
    """Handles the signals, and raises KeyboardInterrupt again if a library swallows it, as imports may."""

    def __init__(self) -> None:
        self.number = 0  # the signal's number, once one has come
        signal.signal(signal.SIGALRM, self._insist)
        for number in signal.SIGINT, signal.SIGTERM:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._interrupt)

    def close(self) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)

    def _interrupt(self, number: int, _: object) -> None:
        self.number = number
        signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS, _AGAIN_SECONDS)
        raise KeyboardInterrupt

    def _insist(self, *_: object) -> None:
        error = sys.exception()
        while error is not None and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if error is None:  # no KeyboardInterrupt is being handled, so it was swallowed
            raise KeyboardInterrupt
