"""Rounds under a flood of calls, at twice the rate that the server can answer.

Usage: python benchmarks/deployment/overload.py [SECONDS]

h2load, from nghttp2, plays newcomers that ignore the time to come back, which is the worst case.
"""

import json
import re
import subprocess
import sys
import time
from collections import Counter

from harness import Trial, free_addresses, get, peak_megabytes, trial, until

from fedort.wire import federation_pb2 as pb

SIZES = dict.fromkeys(("north", "south", "east", "west"), 64)
COHORT, CONNECTIONS, STREAMS = 2, 50, 1000


def flood(t: Trial, seconds: float, *limits: object) -> subprocess.Popen[str]:
    caller = pb.Caller(protocol_version=1, client_id="newcomer", instance="only").SerializeToString()
    (body := t.folder / "call").write_bytes(b"\0" + len(caller).to_bytes(4, "big") + caller)
    options = (
        "-D",
        f"{1000 * seconds:.0f}ms",
        "-d",
        body,
        "-H",
        "content-type: application/grpc",
        "-H",
        "te: trailers",
        *limits,
    )
    command = ["h2load", *map(str, options), f"http://{t.address}/fedort.v1.Federation/Describe"]
    t.started.append(process := subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    return process


def answered(status: str) -> int:
    return sum(json.loads(get(status, "status.json"))["calls"].values())


def main(seconds: float = 60) -> None:
    with trial() as t:
        t.lay_out(32, SIZES)
        [status], settings = (
            free_addresses(1),
            ("--set", f"round.clients={COHORT}", "--set", f"server.max_calls={10**9}"),
        )
        options = "-o", "run", "--listen", t.address, "--status", status, *settings
        server = t.fedort("server", "experiment.toml", *options)
        until(lambda: "listening" in (t.folder / "log").read_text())
        flood(t, seconds / 6, "-c", 10, "-m", 10).wait()
        capacity = answered(status) / (seconds / 6)
        print(f"it answers {capacity:.0f} calls a second", flush=True)

        for name in SIZES:
            t.client(name)
        until(lambda: json.loads(get(status, "status.json"))["connected"] == len(SIZES))
        load = flood(t, seconds, "-c", CONNECTIONS, "-m", STREAMS, "--rps", 2 * capacity / CONNECTIONS)
        time.sleep(seconds / 6)  # for the backlog to build
        first, health = t.rounds_done(), Counter[str]()
        while load.poll() is None:
            health[get(status, "healthz").strip()] += 1
            last = t.rounds_done()
            time.sleep(0.5)
        offered = int(re.search(r"(\d+) started", load.communicate()[0])[1]) / seconds
        facts = json.loads(get(status, "status.json"))
        lost = sum(site["failed"] for site in facts["devices"])
        print(f"offered {offered:.0f} a second: {last - first} rounds in the last {seconds * 5 / 6:.0f} s,")
        print(
            f"{lost} leases lost, {peak_megabytes(server):.0f} MB at the peak; /healthz said {dict(health)}"
        )
        until(lambda: get(status, "healthz") == "ok\n")
        sys.exit(last == first or lost > 0)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
