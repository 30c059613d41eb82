"""What the RPC handlers leave for the dispatcher to do."""

from collections import deque
from collections.abc import Callable

from fedort.coordinator.coordinator import Coordinator
from fedort.coordinator.effects import Effect
from fedort.server.waiting import Doorbell

Event = Callable[[], list[Effect]]


class Events:
    """They are put on the event loop, and run on another thread."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._events: deque[Event] = deque()
        self._updates: deque[Event] = deque()
        self._bell = Doorbell()

    def __bool__(self) -> bool:
        return bool(self._next_queue())

    def put(self, event: Event, is_update: bool = False) -> None:
        """An update waits while none can count, as when a round is evaluated."""
        (self._updates if is_update else self._events).append(event)
        self._bell.ring()

    async def wait(self, seconds: float) -> None:
        await self._bell.wait(seconds)

    def work_off(self) -> list[Effect]:
        """As many as there are, up to the first with effects."""
        for _ in range(len(self._events) + len(self._updates)):
            if (queue := self._next_queue()) and (effects := queue.popleft()()):
                return effects
        return []

    def _next_queue(self) -> deque[Event] | None:
        return self._events or (self._updates if self._coordinator.is_training else None)
