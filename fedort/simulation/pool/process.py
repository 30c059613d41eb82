"""The main program of a worker process, which serves one job at a time."""

import os
import sys
from collections.abc import Callable
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from fedort.core.errors import FedortError, InputError
from fedort.core.processes import follow_parent
from fedort.data.dataset import Dataset, Read, Stream
from fedort.simulation.blocks import ClientDiverged
from fedort.simulation.pool.jobs import ClientData, Diverged, Done, Failed, Job, Ready, Reply, Setup
from fedort.simulation.pool.memory import SharedMemory
from fedort.simulation.worker import Worker
from fedort.store.bundle import Bundle
from fedort.store.client_states import ClientStates


def serve(
    job: Job, worker: Worker, states: ClientStates, memory: SharedMemory, reopen: Callable[[str], Read]
) -> Reply:
    """Compute one job, and turn any failure into a reply."""

    def dataset(share: ClientData) -> Dataset:
        arrays = {
            n: memory[p] if share.content is None else p.within(share.content)
            for n, p in share.arrays.items()
        }
        stream = Stream(reopen(share.source), memory[share.streamed]) if share.streamed else None
        return Dataset(arrays, share.source, stream)

    given, sums = (
        {name: memory[place] for name, place in places.items()} for places in (job.broadcast, job.sums)
    )
    try:
        total = worker.perform(job.block, given, map(dataset, job.shares), states, sums)
    except ClientDiverged as error:
        return Diverged(error.client, error.cause)
    except (FedortError, OSError) as error:  # the disk may be too full for a client's state
        return Failed(str(error), isinstance(error, InputError))
    return Done(total.scalars, list(total.vectors), total.scale)


def main(pipe: str, memory: str) -> None:
    follow_parent()
    connection = Connection(int(pipe))
    setup = msgspec.msgpack.decode(connection.recv_bytes(), type=Setup)
    shared, bundle = SharedMemory(int(memory)), Bundle.open(Path(os.fsdecode(setup.bundle)))
    worker = Worker(bundle, setup.compute, setup.fault)

    @cache
    def reopen(source: str) -> Read:
        from fedort.data.loading import load  # most workers never read a file

        stream = load(source, bundle.signature, schema=setup.schema, budget=0).stream
        assert stream is not None
        return stream.read

    states, decoder = ClientStates(Path(os.fsdecode(setup.states))), msgspec.msgpack.Decoder(Job)
    reply: Reply = Ready()
    while True:
        try:
            connection.send_bytes(msgspec.msgpack.encode(reply))
            job = decoder.decode(connection.recv_bytes())
        except (EOFError, ConnectionError):
            return
        reply = serve(job, worker, states, shared, reopen)


if __name__ == "__main__":
    main(*sys.argv[1:])
