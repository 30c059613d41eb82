"""The main program of a worker process, which serves one job at a time."""

import os
import sys
from collections.abc import Callable
from functools import cache
from mmap import mmap
from pathlib import Path

import msgspec

from fedort.config.settings import Schema
from fedort.core.errors import DivergedError, FedortError, InputError
from fedort.core.processes import follow_parent
from fedort.core.system import system
from fedort.data.dataset import Dataset, Read, Stream
from fedort.data.readings import Readings
from fedort.simulation.pool.jobs import ClientData, Done, Failed, Job, Reply, Setup
from fedort.simulation.worker import Worker
from fedort.store.bundle import Bundle
from fedort.store.client_states import ClientStates


def serve(
    job: Job,
    worker: Worker,
    states: ClientStates,
    memory: mmap,
    reopen: Callable[[str], Read],
    schema: Schema,
) -> Reply:
    """Compute one job, and turn any failure into a reply."""

    def dataset(share: ClientData) -> Dataset:
        arrays = {
            n: p.within(memory if share.content is None else share.content) for n, p in share.arrays.items()
        }
        if share.content is not None:
            return Readings(arrays, share.source, schema).dataset()
        stream = Stream(reopen(share.source), share.streamed.within(memory)) if share.streamed else None
        return Dataset(arrays, share.source, stream, schema)

    given, sums = (
        {name: place.within(memory) for name, place in places.items()} for places in (job.broadcast, job.sums)
    )
    try:
        total = worker.perform(job.block, given, map(dataset, job.shares), states, sums)
    except (FedortError, OSError) as error:  # the disk may be too full for a client's state
        cause = error.cause if isinstance(error, DivergedError) else None
        return Failed(str(error), isinstance(error, InputError), cause)
    return Done(
        total.scalars,
        list(total.vectors),
        total.scale,
        None if total.statistics is None else total.statistics.tobytes(),
    )


def main(pipe: str, memory: str) -> None:
    follow_parent()
    connection = system.PipeEnd(int(pipe))
    setup = msgspec.msgpack.decode(connection.recv_bytes(), type=Setup)
    shared = system.SharedMemory.attach(memory, setup.memory_size)
    bundle = Bundle.open(Path(os.fsdecode(setup.bundle)))
    worker = Worker(bundle, setup.compute, setup.fault, setup.program)

    @cache
    def reopen(source: str) -> Read:
        from fedort.data.loading import load  # most workers never read a file

        stream = load(
            source, bundle.signature, schema=setup.schema, budget=0, text_format=setup.text_format
        ).stream
        assert stream is not None
        return stream.read

    states, decoder = ClientStates(Path(os.fsdecode(setup.states))), msgspec.msgpack.Decoder(Job)
    reply: Reply = None
    while True:
        try:
            connection.send_bytes(msgspec.msgpack.encode(reply))
            job = decoder.decode(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        reply = serve(job, worker, states, shared, reopen, setup.schema)


if __name__ == "__main__":
    main(*sys.argv[1:])
