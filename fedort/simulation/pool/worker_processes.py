"""The workers' processes, and the pipes to them."""

import os
import subprocess
from collections.abc import Iterator
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import msgspec

from fedort.core.errors import FedortError
from fedort.core.processes import cause_of_death, reap, spawn
from fedort.simulation.pool.jobs import Job, Reply, Setup
from fedort.simulation.pool.memory import anonymous_file

_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


class WorkerProcesses:
    """Starts and talks to the workers. Started early, they import their libraries in the meantime."""

    def __init__(self) -> None:
        self.descriptor = anonymous_file()  # of the shared memory
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}

    def __len__(self) -> int:
        return len(self._processes)

    def __iter__(self) -> Iterator[Connection]:
        return iter(self._processes)

    def start(self, size: int) -> None:
        """Start workers until there are `size` of them."""
        while len(self) < size:
            ours, theirs = Pipe()
            with theirs:
                files = (theirs.fileno(), self.descriptor)
                self._processes[ours] = spawn("fedort.simulation.pool.process", files, files)

    def send(self, worker: Connection, job: Setup | Job) -> None:
        try:
            worker.send_bytes(msgspec.msgpack.encode(job))
        except OSError:
            raise self._death(worker) from None

    def receive(self, worker: Connection) -> Reply:
        try:
            return _decoder.decode(worker.recv_bytes())
        except (EOFError, OSError):
            raise self._death(worker) from None

    def close(self) -> None:
        for connection, process in self._processes.items():
            reap(process)
            connection.close()
        os.close(self.descriptor)

    def _death(self, worker: Connection) -> FedortError:
        process = self._processes[worker]
        return FedortError(
            f"simulation worker {process.pid} {cause_of_death(process)}. Completed rounds are kept, and the "
            "same command resumes the run; if memory ran out, use fewer workers"
        )
