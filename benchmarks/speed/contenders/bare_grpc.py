"""Sends a model's bytes to each client and back over gRPC, with no protobuf, digests, averaging or files.

Usage: bare_grpc.py server|client ADDRESS
"""

import itertools
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.speed.contenders.job import Job

CHUNK = 2**20


def chunks(model: bytearray) -> Iterator[bytes]:
    return (bytes(memoryview(model)[at : at + CHUNK]) for at in range(0, len(model), CHUNK))


def serve(job: Job, address: str, model: bytearray) -> None:
    numbers = itertools.count(1)
    round_ends = threading.Barrier(job.clients, lambda: job.announce(next(numbers)))

    def upload(stream: Iterator[bytes], _: object) -> bytes:
        assert sum(map(len, stream)) == len(model)
        round_ends.wait()
        return b""

    handlers = {
        "Download": grpc.unary_stream_rpc_method_handler(lambda *_: chunks(model)),
        "Upload": grpc.stream_unary_rpc_method_handler(upload),
    }
    service = grpc.method_handlers_generic_handler("Bare", handlers)
    server = grpc.server(ThreadPoolExecutor(2 * job.clients), [service])
    server.add_insecure_port(address)
    server.start()
    server.wait_for_termination()


def take_part(job: Job, address: str, model: bytearray) -> None:
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    with grpc.insecure_channel(address, options) as channel:
        for _ in range(job.rounds):
            for at, chunk in enumerate(channel.unary_stream("/Bare/Download")(b"", wait_for_ready=True)):
                memoryview(model)[at * CHUNK : at * CHUNK + len(chunk)] = chunk
            channel.stream_unary("/Bare/Upload")(chunks(model))


if __name__ == "__main__":
    given = Job.given()
    role = {"server": serve, "client": take_part}[sys.argv[1]]
    role(given, sys.argv[2], bytearray(b"\1") * (given.megabytes * 10**6))
