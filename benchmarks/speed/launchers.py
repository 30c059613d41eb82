"""The commands that start each contender. A launcher may first write input files, which is not timed."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import onnx

import fedort
from benchmarks.deployment.harness import free_addresses, vector_bundle
from benchmarks.speed.contenders.fedort_client import CHANGE, FEATURES
from benchmarks.speed.contenders.job import Job
from benchmarks.speed.contenders.plain_onnx import plain_model
from benchmarks.speed.turn import Command, Failed, Launch

RELEASE_1 = "9edd1e59bc64e0545a0db30f49291ba143540c78"
Launcher = Callable[[Job, Path, Path], Launch]  # (job, working folder, Python interpreter)


@dataclass(frozen=True)
class Contender:
    launch: Launcher
    is_peer: bool = False
    takes_gpu: bool = False
    on_stock: bool = False  # whether it gets stock onnxruntime, whatever is installed
    settings: tuple[str, ...] = ()  # override the workload's; the command line overrides these


def _program(python: Path, name: str, *arguments: object) -> Command:
    return [python, "-m", f"benchmarks.speed.contenders.{name}", *arguments]


def _alone(name: str) -> Launcher:
    return lambda job, folder, python: Launch([_program(python, name)])


def _on_one_core(launcher: Launcher) -> Launcher:
    def launch(job: Job, folder: Path, python: Path) -> Launch:
        [command] = launcher(job, folder, python).commands
        return Launch([["taskset", "--cpu-list", min(os.sched_getaffinity(0)), *command]])

    return launch


def _release_1(name: str) -> Launcher:
    """The program with release 1's package, which Python finds in the working folder."""

    def launch(job: Job, folder: Path, python: Path) -> Launch:
        archive = subprocess.run(
            ["git", "archive", RELEASE_1, "fedort"], cwd=Path(__file__).parents[2], capture_output=True
        )
        if archive.returncode:
            raise Failed(f"it needs commit {RELEASE_1} in the repository's history")
        subprocess.run(["tar", "--extract"], input=archive.stdout, cwd=folder, check=True)
        return _alone(name)(job, folder, python)

    return launch


def _served(name: str) -> Launcher:
    def launch(job: Job, folder: Path, python: Path) -> Launch:
        [address] = free_addresses(1)
        return Launch(
            [_program(python, name, role, address) for role in ["server", *["client"] * job.clients]]
        )

    return launch


def _fedort(job: Job, folder: Path, python: Path, command: str, tables: str, *options: str) -> Command:
    head = f"rounds = {job.rounds}\neval_every = {job.eval_every}\nround.clients = {job.seats}\n"
    (folder / "experiment.toml").write_text(head + tables)
    return [python, "-m", "fedort", command, "experiment.toml", "-o", "run", *options]


def _simulate(job: Job, folder: Path, python: Path, model: str, data: str) -> Launch:
    local = f"local = {{ batch_size = {job.batch_size}, lr = {job.lr} }}\n"
    tables = f"model.{model}\ndata = {{ train = '{data}', clients = {job.clients} }}\n{local}"
    options = ["--device", job.device, *["--no-lockstep"] * (not job.lockstep)]
    return Launch([_fedort(job, folder, python, "simulate", tables, *options)])


def _fedort_by_name(job: Job, folder: Path, python: Path) -> Launch:
    if job.examples != Job.examples:
        raise Failed("from its name, fedort takes all of Fashion-MNIST")
    return _simulate(job, folder, python, f"name = '{job.model}'", "fashion-mnist")


def _fedort_from_files(job: Job, folder: Path, python: Path) -> Launch:
    """Simulate from files of any size. There is no test data, since its cost would not scale with them."""
    onnx.save(plain_model(job.model), folder / "model.onnx")
    return _simulate(job, folder, python, "path = 'model.onnx'", str(job.file("train", "x")))


def _fedort_server(job: Job, folder: Path, python: Path) -> Launch:
    def check() -> None:
        if (fedort.Run(folder / "run").weights()["w"] != CHANGE * job.rounds).any():
            raise Failed("the weights are not the sum of the rounds' updates")

    vector_bundle(folder / "bundle", FEATURES, job.megabytes * 250_000)
    [address] = free_addresses(1)
    server = _fedort(job, folder, python, "server", "model.path = 'bundle'\n", "--listen", address)
    clients = [_program(python, "fedort_client", address, f"client-{at}") for at in range(job.clients)]
    return Launch([server, *clients], check)


def _pfl(job: Job, folder: Path, python: Path) -> Launch:
    """Start pfl's workers directly, as its guide does, to avoid the start-up time and memory of torchrun."""
    group = ["GLOO_SOCKET_IFNAME=lo", f"PFL_WORKER_ADDRESSES={','.join(free_addresses(job.processes))}"]
    worker = _program(python, "pfl_worker")
    return Launch([["env", *group, f"PFL_WORKER_RANK={rank}", *worker] for rank in range(job.processes)])


def _superlink(job: Job, folder: Path, python: Path) -> Launch:
    def daemon(name: str, address: str, *options: str) -> Command:
        host, port = address.split(":")
        polling = f"FLWR_SUPEREXEC_TASK_POLL_INTERVAL={job.poll_seconds}"
        return [
            "env",
            polling,
            python.with_name(name),
            "--insecure",
            "--host",
            host,
            "--port",
            port,
            *options,
        ]

    link, *nodes = free_addresses(1 + job.clients)
    supernodes = [daemon("flower-supernode", node, "--superlink", link) for node in nodes]
    return Launch([daemon("flower-superlink", link), *supernodes, _program(python, "flower_submit", link)])


SIMULATORS = {
    "fedort": Contender(_fedort_by_name, takes_gpu=True),
    "flower": Contender(_alone("flower_simulation"), is_peer=True),
    "pfl": Contender(_pfl, is_peer=True),
    "bare": Contender(_alone("bare_ort")),
}
# The same two as their own guides write them: with torch.optim, and pfl in one process.
UNTUNED = {
    "flower-untuned": replace(SIMULATORS["flower"], settings=("torch_optim=true", "keeps_model=false")),
    "pfl-untuned": replace(SIMULATORS["pfl"], settings=("torch_optim=true", "processes=1")),
}
ON_ONE_CORE = {
    "fedort": Contender(_on_one_core(_fedort_by_name)),
    "jax": Contender(_on_one_core(_alone("jax_scan")), is_peer=True),
}
SERVERS = {
    "fedort": Contender(_fedort_server),
    # Flower's rounds are long, so it runs fewer. Its SuperExecs poll once a second, since polls cost CPU.
    "flower": Contender(_served("flower_grpc"), is_peer=True, settings=("rounds=3",)),
    "superlink": Contender(_superlink, is_peer=True, settings=("rounds=2", "poll_seconds=1")),
    "bare": Contender(_served("bare_grpc")),
}
TRAINERS = {
    "fedort": Contender(_alone("fedort_steps"), takes_gpu=True),
    "pytorch": Contender(_alone("pytorch"), is_peer=True, takes_gpu=True),
}
_STEPS = _alone("fedort_steps")
OUR_WAYS = {
    "fedort": Contender(_STEPS, takes_gpu=True),
    "portable": Contender(_STEPS, settings=("engine=portable",)),
    "stock": Contender(_STEPS, on_stock=True),
    "no-kernels": Contender(_STEPS, settings=("kernels=false",)),
}
PAPER_TRAINERS = OUR_WAYS | {"pytorch": Contender(_alone("paper_steps"), is_peer=True, takes_gpu=True)}
PREPARING = {
    "fedort": Contender(_alone("fedort_prepare")),
    "release-1": Contender(_release_1("fedort_prepare")),
}
SCALED = {"fedort": Contender(_fedort_from_files, takes_gpu=True)}
