"""Long polling: waiting for a named notification, with a timeout."""

import asyncio


class Doorbell:
    """Wakes waiters by name. It costs one timer for each waiter, and nothing for those who have left."""

    def __init__(self) -> None:
        self._waiters: dict[str, asyncio.Future[None]] = {}

    async def wait(self, seconds: float, name: str = "") -> None:
        """Wait until it rings for that name, or the time is up. A second waiter wakes the first."""
        self.ring(name)
        loop = asyncio.get_running_loop()
        waiter = self._waiters[name] = loop.create_future()
        timer = loop.call_later(seconds, _release, waiter)
        try:
            await waiter
        finally:
            timer.cancel()
            if self._waiters.get(name) is waiter:
                del self._waiters[name]

    def ring(self, name: str = "") -> None:
        if waiter := self._waiters.get(name):
            _release(waiter)

    def ring_all(self) -> None:
        for waiter in self._waiters.values():
            _release(waiter)


def _release(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
