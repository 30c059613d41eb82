"""Long polling: waiting for a named notification, with a timeout."""

import asyncio


class Doorbell:
    """Wakes waiters by name. It costs one timer for each waiter, and nothing for those who have left."""

    def __init__(self) -> None:
        self._waiters: dict[str, asyncio.Event] = {}

    async def wait(self, seconds: float, name: str = "") -> None:
        """Wait until it rings for that name, or the time is up. A second waiter wakes the first."""
        self.ring(name)
        waiter = self._waiters[name] = asyncio.Event()
        timer = asyncio.get_running_loop().call_later(seconds, waiter.set)
        try:
            await waiter.wait()
        finally:
            timer.cancel()
            if self._waiters.get(name) is waiter:
                del self._waiters[name]

    def ring(self, name: str = "") -> None:
        if waiter := self._waiters.get(name):
            waiter.set()

    def ring_all(self) -> None:
        for waiter in self._waiters.values():
            waiter.set()
