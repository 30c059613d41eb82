"""The Ray backend, for simulations that outgrow one machine.

Each block is a Ray task with no state of its own, so Ray repeats it elsewhere when a worker or a node is
lost. Nodes share no files: the bundle, the data and the clients' states all pass through the driver.
"""

import logging
import os
import secrets
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from msgspec.structs import replace

from fedort.config.settings import Faulty
from fedort.core.errors import FedortError, InputError
from fedort.data.dataset import Dataset
from fedort.data.partition.population import Population, Stored
from fedort.engine.compute import Compute
from fedort.rounds.messages import Broadcast, State, Task, Update
from fedort.run.writer import Writer
from fedort.simulation.blocks import Block
from fedort.simulation.worker import Worker
from fedort.store.bundle import INDEX, Bundle
from fedort.store.client_states import ClientStates
from fedort.store.run import CLIENTS

_RETRIES = 5


@dataclass(frozen=True)
class _Setup:
    token: str
    files: Any  # a reference to the bundle's files, fetched once by each worker
    compute: Compute
    fault: Faulty | None
    program: Any  # a reference too


class _CarriedStates:
    """Clients' states that travel with a Ray task, in place of the run's folder."""

    def __init__(self, given: dict[str, State]) -> None:
        self.given, self.kept = given, dict[str, State]()

    def read(self, client: str, valid_up_to: int, counted: int) -> State:
        return self.given[client]

    def write(self, client: str, number: int, state: State, valid_up_to: int, keep: int) -> None:
        self.kept[client] = state


# In each of Ray's processes, for the run that it last served: a worker for each device that it was given.
_loaded: dict[str, dict[str, Worker]] = {}
# Ray would show each task only its own GPU. But it reuses processes, and CUDA reads that setting only once.
_SHOW_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def _perform(
    setup: _Setup, block: Block, given: Broadcast, states: dict[str, State], *datasets: Dataset
) -> tuple[Update, dict[str, State]] | FedortError:
    carried = _CarriedStates(states)
    try:
        return _worker_for(setup, block).perform(block, given, datasets, carried), carried.kept
    except FedortError as error:
        return error


def _worker_for(setup: _Setup, block: Block) -> Worker:
    if setup.token not in _loaded:
        _loaded.clear()
    workers = _loaded.setdefault(setup.token, {})
    compute = replace(setup.compute, device=_given_gpu()) if _is_cuda(setup.compute) else setup.compute
    if compute.device not in workers:
        with tempfile.TemporaryDirectory(prefix="fedort-") as folder:
            for name, content in ray.get(setup.files).items():
                Path(folder, name).write_bytes(content)
            worker = Worker(Bundle.open(Path(folder)), compute, setup.fault, ray.get(setup.program))
            worker.load(block.task)
        workers[compute.device] = worker
    return workers[compute.device]


def _is_cuda(compute: Compute) -> bool:
    """Whether Ray deals out the GPUs. It knows nothing of WebGPU's adapters."""
    return bool(compute.gpu and compute.gpu.api.name == "cuda")


def _given_gpu() -> str:
    """The GPU that Ray has given this task. Ray names it as the node's CUDA_VISIBLE_DEVICES does."""
    (given,), visible = map(str, ray.get_gpu_ids()), os.environ.get("CUDA_VISIBLE_DEVICES")
    return f"cuda:{visible.split(',').index(given) if visible else given}"


class Cluster:
    """Runs blocks on the Ray cluster at `address`, or the one that the program has joined, or a new one."""

    def __init__(
        self, address: str | None, workers: int | None, writer: Writer, population: Population
    ) -> None:
        self._connected_here = not ray.is_initialized()
        if self._connected_here:
            _connect(address, workers)
        self._workers = workers
        self._population = population
        self._states = ClientStates(writer.journal.folder / CLIENTS)
        plan, compute = writer.plan, writer.plan.hooks.compute
        gpu: dict[str, Any] = {"num_gpus": 1, "runtime_env": _SHOW_ALL_GPUS} if _is_cuda(compute) else {}
        names = (*plan.bundle.files_for(compute.engine), INDEX)
        files = {name: (plan.bundle.folder / name).read_bytes() for name in names}
        fault, program = plan.experiment.fleet.faulty, ray.put(plan.channels.encoded_program)
        self._setup = _Setup(secrets.token_hex(16), ray.put(files), compute, fault, program)
        # Without max_calls, Ray would start a new process for each task that has a GPU.
        self._task: Any = ray.remote(num_cpus=1, max_calls=0, max_retries=_RETRIES, **gpu)(_perform)
        self._data: dict[str, Any] = {}

    def run(self, blocks: Sequence[Block], broadcasts: Mapping[int, Broadcast]) -> Iterator[Update]:
        given = {
            version: ray.put(broadcasts[version]) for version in {block.task.version for block in blocks}
        }
        window = self._workers or 2 * max(1, int(ray.cluster_resources().get("CPU", 1)))
        under_way: deque[Any] = deque()
        for number, block in enumerate(blocks):
            for ahead in blocks[number + len(under_way) : number + window]:
                under_way.append(self._submit(ahead, given[ahead.task.version]))
            try:
                outcome = ray.get(under_way.popleft())
            except ray.exceptions.RayError as error:
                raise FedortError(
                    f"Ray could not do a task: {str(error).strip().splitlines()[-1]} Each node needs the "
                    "same fedort. Completed rounds are kept, and the same command resumes the run"
                ) from error
            if isinstance(outcome, Exception):
                raise outcome
            update, kept = outcome
            for client, state in kept.items():
                self._states.write(client, block.committed + 1, state, block.valid_up_to(client), block.keep)
            yield update

    def close(self) -> None:
        self._data.clear()
        if self._connected_here:
            ray.shutdown()

    def _submit(self, block: Block, given: Any) -> Any:
        stateful = block.clients if block.task.keeps_state else ()
        states = {c: self._states.read(c, block.valid_up_to(c), block.counted[c]) for c in stateful}
        datasets = (self._data_of(client, block.task) for client in block.clients)
        return self._task.remote(self._setup, block, given, states, *datasets)

    def _data_of(self, client: str, task: Task) -> Any:
        """A client's data for a task. Data in memory goes into Ray's store once, and nodes cache it."""
        if task.scope == "test":
            return self._population.data_for(client, task).take(slice(None))
        if client not in self._data:
            data = self._population.data_for(client, task)
            if not isinstance(self._population, Stored):
                return data
            if data.stream:
                return data.take(slice(None))
            self._data[client] = ray.put(data)
        return self._data[client]


def _connect(address: str | None, workers: int | None) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # or Ray warns of its own future
    local: dict[str, Any] = {} if address else {"num_cpus": workers, "include_dashboard": False}
    try:
        ray.init(address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot use the Ray cluster at {address or 'this machine'}: {error}") from None
