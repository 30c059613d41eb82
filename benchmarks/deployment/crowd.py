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
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
import xxhash
from harness import Trial, free_addresses, get, peak_megabytes, trial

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


async def time_check_ins(devices: list[Device]) -> None:
    """Time check-ins while every client has a lease. Without one, the server would hold the call open."""
    await asyncio.gather(*(device.next_lease() for device in devices))
    ANSWERS.clear()
    start = time.perf_counter()

    async def probe(share: list[Device]) -> None:
        while time.perf_counter() < start + PROBE_SECONDS:
            share.append(device := share.pop(0))
            await device.call("CheckIn", device.request)

    callers = min(CALLERS_AT_ONCE, len(devices) // 10)
    await asyncio.gather(*(probe(devices[at::callers]) for at in range(callers)))
    rate = len(ANSWERS["CheckIn"]) / (time.perf_counter() - start)
    print(f"{rate:.0f} check-ins a second from {callers} callers at once, {slowest('CheckIn')}", flush=True)


async def time_rounds(
    server: subprocess.Popen[bytes], status: str, first: int, count: int, size: int
) -> None:
    async def reach(number: int) -> dict[str, Any]:
        while (facts := json.loads(await asyncio.to_thread(get, status, "status.json")))["round"] < number:
            await asyncio.sleep(0.2)
        return facts

    await reach(first - 1)
    ANSWERS.clear()
    before = await reach(0)
    after = await reach(before["round"] + count)
    seconds, rounds = after["time"] - before["time"], after["round"] - before["round"]
    calls = sum(after["calls"].values()) - sum(before["calls"].values())
    print(
        f"{count} round{'s' * (count > 1)} of {size}, with {after['connected']} connected: "
        f"{seconds / rounds:.1f} s each, {calls / seconds:.0f} calls a second, "
        f"{slowest('Download', 'Upload', 'Report')}; "
        f"{peak_megabytes(server):.0f} MB at the peak",
        flush=True,
    )


async def main(count: int = 10_000, rounds: int = 10) -> None:
    """Two rounds are of all the clients, and the later ones of a twentieth."""
    with trial() as t:
        t.lay_out_vector(VALUES)
        [status] = free_addresses(1)
        sizes = "--set", f"round.clients={count}", "--set", f"changes=[{{round=3, clients={count // 20}}}]"
        server = t.fedort(
            "server", "experiment.toml", "-o", "run", "--listen", t.address, "--status", status, *sizes
        )
        await time_check_ins(devices := await gather(t, count))
        crowd = asyncio.gather(*(device.take_part() for device in devices))
        await time_rounds(server, status, 2, 1, count)
        await time_rounds(server, status, 4, rounds, count // 20)
        crowd.cancel()
        with suppress(asyncio.CancelledError):
            await crowd
        await asyncio.gather(*(device.channel.close() for device in devices))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(*map(int, sys.argv[1:])))
