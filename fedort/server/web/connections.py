"""The web port's connections, with the limits that uvicorn leaves out."""

import asyncio
import socket
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from fedort.core.system import system

IDLE_SECONDS = 75  # which is longer than most proxies keep an idle connection


class Connection(H11Protocol):
    """Is cut if, from one look to the next, it has finished no request and taken none of an answer."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._drained = 0
        self._look(None)
        if len(self.connections) > system.MOST_SELECTED:
            transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._drained += 1
        super().resume_writing()

    def _look(self, before: object) -> None:
        is_waiting = not self.cycle or self.cycle.response_complete or self.flow.write_paused
        if (now := (self.cycle, self._drained)) == before and is_waiting:
            self.transport.abort()
        self._next_look: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._look, now)
