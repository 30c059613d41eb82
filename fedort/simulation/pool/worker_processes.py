"""The workers' processes, and the pipes to them."""

import subprocess
from collections.abc import Iterator
from multiprocessing import Pipe

import msgspec

from fedort.core.errors import FedortError
from fedort.core.processes import cause_of_death, reap, spawn
from fedort.core.system import system
from fedort.simulation.pool.jobs import Job, Reply, Setup

_decoder: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


class WorkerProcesses:
    """Starts and talks to the workers. Started early, they import their libraries in the meantime."""

    def __init__(self) -> None:
        self.memory = system.SharedMemory()
        self._processes: dict[system.PipeEnd, subprocess.Popen[bytes]] = {}

    def __len__(self) -> int:
        return len(self._processes)

    def __iter__(self) -> Iterator[system.PipeEnd]:
        return iter(self._processes)

    def start(self, size: int) -> None:
        """Start workers until there are `size` of them, or as many as the system can wait for."""
        while len(self) < min(size, system.MOST_WORKERS):
            ours, theirs = Pipe()
            with theirs:
                arguments, files = (
                    [theirs.fileno(), self.memory.name],
                    [theirs.fileno(), *self.memory.handles],
                )
                self._processes[ours] = spawn("fedort.simulation.pool.process", arguments, files)

    def send(self, worker: system.PipeEnd, job: Setup | Job) -> None:
        try:
            worker.send_bytes(msgspec.msgpack.encode(job))
        except OSError:
            raise self._death(worker) from None

    def receive(self, worker: system.PipeEnd) -> Reply:
        try:
            return _decoder.decode(worker.recv_bytes())
        except (EOFError, OSError):
            raise self._death(worker) from None

    def close(self) -> None:
        for connection, process in self._processes.items():
            reap(process)
            connection.close()
        self.memory.close()

    def _death(self, worker: system.PipeEnd) -> FedortError:
        process = self._processes[worker]
        return FedortError(
            f"simulation worker {process.pid} {cause_of_death(process)}. Completed rounds are kept, and the "
            "same command resumes the run; if memory ran out, use fewer workers"
        )
