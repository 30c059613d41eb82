"""Turns Ctrl-C and SIGTERM into KeyboardInterrupt, so that clean-up code runs."""

import signal
import sys

from fedort.core.system import system

_AGAIN_SECONDS = 0.5


class Interrupts:
    """Handles the signals, and raises KeyboardInterrupt again if a library swallows it, as imports may."""

    def __init__(self) -> None:
        self.number = 0  # the signal's number, once one has come
        self._alarm = system.Alarm(self._insist, _AGAIN_SECONDS)
        for number in system.STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._interrupt)

    def close(self) -> None:
        self._alarm.stop()

    def _interrupt(self, number: int, _: object) -> None:
        self.number = number
        self._alarm.start()
        raise KeyboardInterrupt

    def _insist(self) -> None:
        error = sys.exception()
        while error is not None and not isinstance(error, KeyboardInterrupt):
            error = error.__context__
        if error is None:  # no KeyboardInterrupt is being handled, so it was swallowed
            raise KeyboardInterrupt
