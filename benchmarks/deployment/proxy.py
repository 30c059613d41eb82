"""A TCP proxy on loopback that cuts, stalls and delays its connections."""

import random
import select
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Self


class Proxy:
    """Forwards to `target`, and cuts each connection after at most `lifetime` bytes or `idle` idle seconds.

    One in `stall_every` hangs for `stall` seconds before it is cut, forwarding nothing meanwhile.
    While it `is_cut`, all that it gets is lost.
    """

    def __init__(
        self,
        target: str,
        lifetime: float = float("inf"),
        idle: float = 3600,
        delay: float = 0,
        stall: float = 0,
        stall_every: int = 5,
    ) -> None:
        host, _, port = target.rpartition(":")
        self._target = host, int(port)
        self._lifetime, self._idle, self._delay = lifetime, idle, delay
        self._stall, self._stall_every = stall, stall_every
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._closed = threading.Event()
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.counts: Counter[str] = Counter()
        self.is_cut = False

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        with suppress(OSError):  # only Linux needs this to end `accept`, and others refuse it
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        chance = random.Random(0)
        with suppress(OSError):
            while True:
                device, _ = self._listener.accept()
                budget = self._lifetime * chance.uniform(0.5, 1)
                threading.Thread(target=self._relay, args=(device, budget), daemon=True).start()

    def _relay(self, device: socket.socket, budget: float) -> None:
        with suppress(OSError), device, socket.create_connection(self._target) as server:
            while budget > 0 and not self._closed.is_set():
                ready = select.select([device, server], [], [], self._idle)[0]
                if not ready:
                    self.counts["idle cuts"] += 1
                    return
                for source in ready:
                    if not (data := source.recv(int(min(2**16, max(1, budget))))):
                        return
                    if self.is_cut:
                        continue
                    time.sleep(self._delay)
                    (server if source is device else device).sendall(data)
                    self.counts["bytes"] += len(data)
                    budget -= len(data)
            self.counts["cuts"] += 1
            if self._stall and self.counts["cuts"] % self._stall_every == 0:
                self.counts["stalls"] += 1
                self._closed.wait(self._stall)
