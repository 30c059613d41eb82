"""A load test: thousands of clients, each on its own connection, follow the protocol without training.

Usage: python benchmarks/deployment/crowd.py [CLIENTS] [ROUNDS]

`Device` is also a minimal example for anyone who writes a client in another language.
"""

import asyncio
import resource
import statistics
import sys
import time

import grpc
import numpy as np
import xxhash
from harness import Trial, resident_megabytes, trial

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


class Device:
    def __init__(self, address: str, number: int) -> None:
        self.channel = grpc.aio.insecure_channel(address, OPTIONS)
        self.stub = FederationStub(self.channel)
        self.caller = pb.Caller(protocol_version=1, client_id=f"device-{number}", instance="only")

    async def join(self) -> None:
        files = (await self.stub.Describe(self.caller, wait_for_ready=True)).files
        self.request = pb.CheckInRequest(caller=self.caller, bundle_sha256=files["bundle.json"].digest)

    async def next_lease(self) -> pb.Lease | None:
        while (reply := await self.stub.CheckIn(self.request)).HasField("wait"):
            await asyncio.sleep(reply.wait.seconds)
        return reply.lease if reply.HasField("lease") else None

    async def take_part(self) -> None:
        while lease := await self.next_lease():
            try:
                await self.serve(lease)
            except grpc.aio.AioRpcError as error:  # the next check-in returns the same lease
                await asyncio.sleep(int(error.trailing_metadata()["retry-after-ms"]) / 1000)
        await self.stub.Leave(self.caller)
        await self.channel.close()

    async def serve(self, lease: pb.Lease) -> None:
        stream = self.stub.Download(pb.DownloadRequest(caller=self.caller, digest=lease.weights.digest))
        assert (
            xxhash.xxh3_128(b"".join([chunk.data async for chunk in stream])).hexdigest()
            == lease.weights.digest
        )
        await self.stub.Upload([pb.UploadChunk(caller=self.caller, lease_id=lease.id, data=CHANGE)])
        result = pb.Result(
            scalars={"examples": 1, "loss": 0},
            vectors=["delta"],
            upload=pb.Blob(digest=xxhash.xxh3_128(CHANGE).hexdigest(), size=len(CHANGE)),
            manifest_sha256=lease.manifest_sha256,
        )
        report = pb.ReportRequest(caller=self.caller, lease_id=lease.id, result=result)
        assert not (await self.stub.Report(report)).refusal


async def gather(t: Trial, count: int) -> list[Device]:
    await (first := Device(t.address, 0)).join()
    others = [Device(t.address, number) for number in range(1, count)]
    await asyncio.gather(*(device.join() for device in others))
    return [first, *others]


async def all_at_once(t: Trial, count: int) -> None:
    """Time check-ins while every client has a lease. Without one, the server would hold the call open."""
    server = t.server("rounds=2", f"round.clients={count}", run="all")
    devices, latencies = await gather(t, count), []
    await asyncio.gather(*(device.next_lease() for device in devices))
    start = time.perf_counter()

    async def probe(share: list[Device]) -> None:
        while (began := time.perf_counter()) < start + PROBE_SECONDS:
            share.append(device := share.pop(0))
            await device.stub.CheckIn(device.request)
            latencies.append(time.perf_counter() - began)

    callers = min(CALLERS_AT_ONCE, count // 10)
    await asyncio.gather(*(probe(devices[at::callers]) for at in range(callers)))
    rate, p99 = len(latencies) / (time.perf_counter() - start), statistics.quantiles(latencies, n=100)[-1]
    print(
        f"{rate:.0f} check-ins a second from {callers} callers at once, p99 {1000 * p99:.0f} ms", flush=True
    )
    await asyncio.gather(*(device.take_part() for device in devices))
    t.finish(server)
    print(f"{t.rounds_done('all')} rounds of all {count} clients")


async def many_rounds(t: Trial, count: int, rounds: int) -> None:
    server, memory = t.server(f"rounds={rounds}", f"round.clients={count // 20}"), {}
    crowd = asyncio.gather(*(device.take_part() for device in await gather(t, count)))
    while not crowd.done() and (done := t.rounds_done()) < rounds:
        memory[done] = resident_megabytes(server)
        await asyncio.sleep(0.05)
    await crowd
    t.finish(server)
    marks = [min(memory, key=lambda done: abs(done - share * rounds)) for share in (0.25, 0.5, 1)]
    print(
        f"{rounds} rounds of {count // 20}:", ", ".join(f"{memory[at]:.0f} MB at round {at}" for at in marks)
    )


async def main(count: int = 2000, rounds: int = 200) -> None:
    with trial() as t:
        t.lay_out_vector(VALUES)
        await all_at_once(t, count)
        await many_rounds(t, count, rounds)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    asyncio.run(main(*map(int, sys.argv[1:])))
