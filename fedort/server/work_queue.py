"""The queue through which the RPC handlers pass work to the dispatcher."""

from collections import deque
from collections.abc import Callable
from functools import partial

from fedort.coordinator.coordinator import Coordinator, RoundState
from fedort.coordinator.effects import Effect
from fedort.coordinator.events import Event
from fedort.server.waiting import Doorbell

Action = Callable[[], list[Effect]]


class WorkQueue:
    """Actions are queued on the event loop, and run one at a time on another thread."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._actions: deque[Action] = deque()
        self._updates: deque[Action] = deque()
        self._bell = Doorbell()

    def __bool__(self) -> bool:
        return bool(self._next_queue())

    def put(self, action: Action, is_update: bool = False) -> None:
        """Queue an action. One that delivers an update is held back until the coordinator is training."""
        (self._updates if is_update else self._actions).append(action)
        self._bell.ring()

    def send(self, event: Event) -> None:
        """Queue an event for the coordinator."""
        self.put(partial(self._coordinator.handle, event))

    async def wait(self, seconds: float) -> None:
        await self._bell.wait(seconds)

    def work_off(self) -> list[Effect]:
        """Run the queued actions until one has effects, and return those."""
        for _ in range(len(self._actions) + len(self._updates)):
            if (queue := self._next_queue()) and (effects := queue.popleft()()):
                return effects
        return []

    def _next_queue(self) -> deque[Action] | None:
        return self._actions or (self._updates if self._coordinator.state is RoundState.TRAINING else None)
