"""A load test: thousands of clients, each on its own connection, follow the protocol without training.

Usage: python benchmarks/deployment/crowd.py [CLIENTS] [ROUNDS]

`Device` is also a minimal example for anyone who writes a client in another language.
"""

import asyncio
import itertools
import json
import random
import resource
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
import xxhash
from harness import Trial, free_addresses, get, peak_megabytes, trial

import fedort
from fedort.wire import federation_pb2 as pb
from fedort.wire.federation_pb2_grpc import FederationStub

VALUES = 1000
CHANGE = np.ones(VALUES, "<f4").tobytes()
OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_reconnect_backoff_ms", 1000),
]
CALLERS_AT_ONCE, PROBE_SECONDS = 50, 4
ANSWERS = defaultdict[str, list[float]](list)  # how long each took, by method


class Device:
    def __init__(self, address: str, number: int) -> None:
        self.channel = grpc.aio.insecure_channel(address, OPTIONS)
        self.stub = FederationStub(self.channel)
        self.caller = pb.Caller(protocol_version=1, client_id=f"device-{number}", instance="only")

    async def call(self, method: str, request: object) -> Any:
        """Repeat a call until it is answered: when the server says, or else backing off."""
        for failures in itertools.count():
            try:
                began, call = time.perf_counter(), getattr(self.stub, method)(request, wait_for_ready=True)
                reply = b"".join([chunk.data async for chunk in call]) if method == "Download" else await call
                ANSWERS[method].append(time.perf_counter() - began)
                return reply
            except grpc.aio.AioRpcError as error:
                if error.code().name not in ("RESOURCE_EXHAUSTED", "UNAVAILABLE", "CANCELLED"):
                    raise
                asked = int(error.trailing_metadata().get("retry-after-ms", 0)) / 1000
                await asyncio.sleep((asked or min(0.5 * 2**failures, 8)) * random.uniform(1, 1.5))
        raise AssertionError

    async def join(self) -> None:
        files = (await self.call("Describe", self.caller)).files
        self.request = pb.CheckInRequest(caller=self.caller, bundle_sha256=files["bundle.json"].digest)

    async def next_lease(self) -> pb.Lease | None:
        while (reply := await self.call("CheckIn", self.request)).HasField("wait"):
            await asyncio.sleep(reply.wait.seconds)
        return reply.lease if reply.HasField("lease") else None

    async def take_part(self) -> None:
        while lease := await self.next_lease():
            await self.serve(lease)
        await self.call("Leave", self.caller)
        await self.channel.close()

    async def serve(self, lease: pb.Lease) -> None:
        weights = await self.call(
            "Download", pb.DownloadRequest(caller=self.caller, digest=lease.weights.digest)
        )
        assert xxhash.xxh3_128(weights).hexdigest() == lease.weights.digest
        await self.call("Upload", [pb.UploadChunk(caller=self.caller, lease_id=lease.id, data=CHANGE)])
        result = pb.Result(
            scalars={"examples": 1, "loss": 0},
            vectors=["delta"],
            upload=pb.Blob(digest=xxhash.xxh3_128(CHANGE).hexdigest(), size=len(CHANGE)),
            manifest_sha256=lease.manifest_sha256,
        )
        report = pb.ReportRequest(caller=self.caller, lease_id=lease.id, result=result)
        assert not (await self.call("Report", report)).refusal


async def gather(t: Trial, count: int) -> list[Device]:
    await (first := Device(t.address, 0)).join()
    others = [Device(t.address, number) for number in range(1, count)]
    await asyncio.gather(*(device.join() for device in others))
    return [first, *others]


def slowest(*methods: str) -> str:
    seconds = [answer for method in methods for answer in ANSWERS[method]]
    ANSWERS.clear()
    return (
        f"p99 {1000 * statistics.quantiles(seconds, n=100)[-1]:.0f} ms, slowest {1000 * max(seconds):.0f} ms"
    )


async def summary(t: Trial, server: subprocess.Popen[bytes], run: str, crowd: Awaitable[object]) -> str:
    """Wait for a run's end, and give its times and the server's memory."""
    crowd, peak = asyncio.ensure_future(crowd), 0.0
    while not crowd.done():
        with suppress(TypeError, OSError):  # it has just ended
            peak = peak_megabytes(server)
        await asyncio.wait([crowd], timeout=0.2)
    await crowd
    t.finish(server)
    seconds = fedort.Run(t.folder / run).metrics[-1]["seconds"]  # the first includes the probe
    return (
        f"{seconds:.1f} s for the last, {slowest('Download', 'Upload', 'Report')}; {peak:.0f} MB at the peak"
    )


async def all_at_once(t: Trial, count: int) -> None:
    """Time check-ins while every client has a lease. Without one, the server would hold the call open."""
    server = t.server("rounds=2", f"round.clients={count}", run="all")
    devices = await gather(t, count)
    await asyncio.gather(*(device.next_lease() for device in devices))
    ANSWERS.clear()
    start = time.perf_counter()

    async def probe(share: list[Device]) -> None:
        while time.perf_counter() < start + PROBE_SECONDS:
            share.append(device := share.pop(0))
            await device.call("CheckIn", device.request)

    callers = min(CALLERS_AT_ONCE, count // 10)
    await asyncio.gather(*(probe(devices[at::callers]) for at in range(callers)))
    rate = len(ANSWERS["CheckIn"]) / (time.perf_counter() - start)
    print(f"{rate:.0f} check-ins a second from {callers} callers at once, {slowest('CheckIn')}", flush=True)
    crowd = asyncio.gather(*(device.take_part() for device in devices))
    print(f"2 rounds of all {count} clients: {await summary(t, server, 'all', crowd)}", flush=True)


async def many_rounds(t: Trial, count: int, rounds: int) -> None:
    """Everyone arrives at once, and rounds of a twentieth are timed once all have been let in."""
    [status], began = free_addresses(1), time.perf_counter()
    options = "--listen", t.address, "--status", status, "--set", f"round.clients={count // 20}"
    server, devices = t.fedort("server", "experiment.toml", "-o", "run", *options), [Device(t.address, 0)]
    await devices[0].join()
    devices += [Device(t.address, number) for number in range(1, count)]

    async def live(device: Device) -> None:
        await device.join()
        await device.take_part()

    async def reach(key: str, least: int) -> dict[str, Any]:
        while (facts := json.loads(await asyncio.to_thread(get, status, "status.json")))[key] < least:
            await asyncio.sleep(1)
        return facts

    crowd = asyncio.gather(*map(live, devices))
    before = await reach("connected", count)
    print(f"all {count} were connected after {time.perf_counter() - began:.0f} s", flush=True)
    ANSWERS.clear()
    after = await reach("round", before["round"] + rounds)
    seconds, calls = (
        after["time"] - before["time"],
        sum(after["calls"].values()) - sum(before["calls"].values()),
    )
    print(
        f"{rounds} rounds of {count // 20}, with {after['connected']} connected: "
        f"{seconds / (after['round'] - before['round']):.1f} s each, {calls / seconds:.0f} calls a second, "
        f"{slowest('Download', 'Upload', 'Report')}; {peak_megabytes(server):.0f} MB at the peak"
    )
    crowd.cancel()
    with suppress(asyncio.CancelledError):
        await crowd
    await asyncio.gather(*(device.channel.close() for device in devices))


async def main(count: int = 10_000, rounds: int = 4) -> None:
    with trial() as t:
        t.lay_out_vector(VALUES)
        await all_at_once(t, count)
        await many_rounds(t, count, rounds)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(*map(int, sys.argv[1:])))
