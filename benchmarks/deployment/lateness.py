"""How soon the log and the status page name a site that is frozen, and one stuck in its data function.

Usage: python benchmarks/deployment/lateness.py
"""

import json
import signal
import sys
import threading
import time

from harness import free_addresses, get, trial, until

import fedort

SIZES = dict.fromkeys(("north", "south", "east", "west"), 64)

if __name__ == "__main__":
    with trial() as t:
        t.lay_out(32, SIZES)
        [status], flowing = free_addresses(1), threading.Event()
        t.fedort("server", "experiment.toml", "-o", "run", "--listen", t.address, "--status", status)
        north, *_ = (t.client(name) for name in list(SIZES)[:3])

        def seconds_to_name(site: str, trouble: str) -> float:
            began, start = time.monotonic(), (t.folder / "log").stat().st_size

            def is_named() -> bool:
                shown = {
                    (w["client"], w["trouble"]) for w in json.loads(get(status, "status.json"))["awaited"]
                }
                return (site, trouble) in shown and f"waiting for {site} (" in (t.folder / "log").read_text()[
                    start:
                ]

            until(is_named)
            print(f"{site} was named as {trouble} after {(seconds := time.monotonic() - began):.0f} s")
            return seconds

        flowing.set()
        with fedort.Client(t.address, lambda: flowing.wait() and t.folder / "clients/west.npz", id="west"):
            until(lambda: t.rounds_done() > 2)
            north.send_signal(signal.SIGSTOP)
            frozen, done = seconds_to_name("north", "silent"), t.rounds_done()
            north.send_signal(signal.SIGCONT)
            until(lambda: t.rounds_done() > done + 2)
            flowing.clear()
            stuck = seconds_to_name("west", "stalled")
            flowing.set()
        sys.exit(max(frozen, stuck) > 60)
