"""The backend of long-lived worker processes. ORT holds the GIL during a step, so threads would not help."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from multiprocessing.connection import wait

import numpy as np

from fedort.core.errors import DivergedError, FedortError, InputError
from fedort.core.system import system
from fedort.data.dataset import Dataset
from fedort.data.partition.population import Population, Stored
from fedort.rounds.messages import Broadcast, Task, Update
from fedort.run.writer import Writer
from fedort.simulation.blocks import Block
from fedort.simulation.pool.jobs import ClientData, Done, Failed, Job, Reply, Setup
from fedort.simulation.pool.memory import Layout, Place
from fedort.simulation.pool.worker_processes import WorkerProcesses
from fedort.simulation.secure import make_collector
from fedort.store.run import CLIENTS


class Pool:
    """Hands blocks to the workers, with the data, the weights and the sums in shared memory."""

    def __init__(self, workers: WorkerProcesses, writer: Writer, population: Population) -> None:
        self._workers, size = workers, len(workers)
        plan, last = writer.plan, writer.coordinator.checkpoint
        layout, given, packing = Layout(), plan.channels.broadcast(last), plan.channels.upload
        # Each worker may be on another round's weights. Memory that is never written costs nothing.
        self._boards = [
            {name: layout.reserve("float32", v.shape) for name, v in given.items()} for _ in range(size)
        ]
        self._posted = [-1] * size  # the round that each board shows
        # Two slots a worker, so that it can go on while an earlier block is still being worked on.
        vectors, kind = packing.sizes.items(), make_collector(plan.task(last, "train", 1), packing).sum_type
        self._slots = [{name: layout.reserve(kind, (n,)) for name, n in vectors} for _ in range(2 * size)]
        self._population = population
        stored = population.shares if isinstance(population, Stored) else {}
        self._shares = {
            client: _reserve(layout, data, population.size_of(client)) for client, (data, _) in stored.items()
        }

        self._memory = workers.memory.allocate(layout.size or 1)  # nothing empty can be mapped
        folders = bytes(plan.bundle.folder), bytes(writer.journal.folder / CLIENTS)
        fault, program = plan.experiment.fleet.faulty, plan.channels.encoded_program
        for worker in workers:
            workers.send(
                worker,
                Setup(
                    *folders,
                    len(self._memory),
                    plan.hooks.compute,
                    fault,
                    writer.schema,
                    program,
                    plan.experiment.data.text_format,
                ),
            )
        for client, share in self._shares.items():
            moved = {name: place.within(self._memory) for name, place in share.arrays.items()}
            data = population.data_of(client)
            for name, array in data.arrays.items():
                moved[name][...] = array
            if data.stream and share.streamed:
                share.streamed.within(self._memory)[...] = data.stream.rows
            stored[client] = replace(data, arrays=moved), slice(None)  # so that the first copy is freed
        for worker in workers:
            workers.receive(worker)

    def run(self, blocks: Sequence[Block], broadcasts: Mapping[int, Broadcast]) -> Iterator[Update]:
        idle, sent = list(self._workers), 0
        busy: dict[system.PipeEnd, int] = {}
        finished: dict[int, Reply] = {}
        for number, block in enumerate(blocks):
            while True:
                while idle and sent < min(len(blocks), number + len(self._slots)):
                    version = blocks[sent].task.version
                    in_use = {blocks[at].task.version for at in busy.values()}
                    board = self._post(version, broadcasts[version], in_use)
                    shares = [self._share(client, blocks[sent].task) for client in blocks[sent].clients]
                    self._workers.send(
                        idle[-1], Job(blocks[sent], board, shares, self._slots[sent % len(self._slots)])
                    )
                    busy[idle.pop()] = sent
                    sent += 1
                if number in finished:
                    break
                # Idle workers too: they become readable only if they die.
                for worker in wait(list(self._workers)):
                    assert isinstance(worker, system.PipeEnd)
                    reply = self._workers.receive(worker)
                    finished[busy.pop(worker)] = reply
                    idle.append(worker)
            yield self._update(block, finished.pop(number), number % len(self._slots))

    def _post(self, version: int, given: Broadcast, in_use: set[int]) -> dict[str, Place]:
        """Copy a broadcast into a free board of the shared memory, unless one holds it already."""
        if version not in self._posted:
            free = next(at for at, shown in enumerate(self._posted) if shown not in in_use)
            self._posted[free] = version
            for name, place in self._boards[free].items():
                place.within(self._memory)[...] = given[name]
        return self._boards[self._posted.index(version)]

    def _share(self, client: str, task: Task) -> ClientData:
        if client in self._shares and task.scope != "test":
            return self._shares[client]
        data, layout = self._population.readings_for(client, task), Layout()
        places = {name: layout.reserve(a.dtype.name, a.shape) for name, a in data.arrays.items()}
        content = bytearray(layout.size)
        for name, place in places.items():
            place.within(content)[...] = data.arrays[name]
        return ClientData(data.source, places, bytes(content))

    def _update(self, block: Block, reply: Reply, slot: int) -> Update:
        if isinstance(reply, Failed):
            if reply.divergence is not None:
                raise DivergedError(reply.message, reply.divergence)
            raise (InputError if reply.bad_input else FedortError)(reply.message)
        assert isinstance(reply, Done)
        vectors = {name: self._slots[slot][name].within(self._memory) for name in reply.vectors}
        statistics = None if reply.statistics is None else np.frombuffer(reply.statistics)
        return Update(block.clients, reply.scalars, vectors, reply.scale, statistics=statistics)


def _reserve(layout: Layout, data: Dataset, rows: int) -> ClientData:
    streamed = layout.reserve("int64", (rows,)) if data.stream else None
    places = {name: layout.reserve(a.dtype.name, (rows, *a.shape[1:])) for name, a in data.arrays.items()}
    return ClientData(data.source, places, streamed=streamed)
