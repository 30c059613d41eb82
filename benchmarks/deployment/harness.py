"""Helpers for the deployment trials: they start servers and clients on loopback, and kill them at the end."""

import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import safetensors.numpy
from msgspec.structs import replace

import fedort
from fedort.core.manifest import Manifest
from fedort.store.bundle import INDEX, TENSORS, Bundle

PATIENCE = 600
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_addresses(count: int) -> list[str]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def mlp_bundle(folder: Path, features: int) -> Path:
    model = {"name": "mlp", "input_shape": [features]}
    return fedort.prepare(fedort.Experiment.from_dict({"rounds": 1, "model": model}), folder)


def vector_bundle(folder: Path, features: int, values: int) -> None:
    """Write a bundle that can be sent but not trained: its weights are one zero vector, `w`."""
    bundle = Bundle.open(mlp_bundle(folder, features))
    safetensors.numpy.save_file({"weights": np.zeros(values, np.float32)}, folder / TENSORS)
    (folder / INDEX).unlink()
    Bundle.seal(folder, replace(bundle.index, manifest=Manifest.pack([("w", (values,), "weight")])))


class Trial:
    """A temporary folder with an experiment, and the processes that were started in it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.started: list[subprocess.Popen[bytes]] = []
        [self.address] = free_addresses(1)  # a restarted server must come back to one port

    def fedort(self, *arguments: object) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            command = [sys.executable, "-m", "fedort", *map(str, arguments)]
            self.started.append(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log))
        return self.started[-1]

    def server(self, *settings: str, run: str = "run") -> subprocess.Popen[bytes]:
        options = [word for setting in settings for word in ("--set", setting)]
        return self.fedort("server", "experiment.toml", "-o", run, "--listen", self.address, *options)

    def client(self, name: str, address: str | None = None, *options: str) -> subprocess.Popen[bytes]:
        data = f"clients/{name}.npz"
        return self.fedort(
            "client", "--server", address or self.address, "--data", data, "--state-dir", name, *options
        )

    def rounds_done(self, run: str = "run") -> int:
        path = self.folder / run / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def finish(self, *processes: subprocess.Popen[bytes]) -> None:
        if any(process.wait(PATIENCE) for process in processes):
            raise SystemExit("a process failed:\n" + (self.folder / "log").read_text()[-3000:])

    def lay_out(self, features: int, sizes: dict[str, int]) -> None:
        """An experiment with the built-in MLP, and a file of examples for each client."""
        mlp_bundle(self.folder / "bundle", features)
        (self.folder / "clients").mkdir()
        for seed, (name, size) in enumerate(sizes.items()):
            x = np.random.default_rng(seed).normal(size=(size, features))
            np.savez(self.folder / "clients" / f"{name}.npz", x=x, y=x[:, :10].argmax(axis=1))
        data = f'[data]\ntrain = "clients"\nclients = {len(sizes)}\n'
        self._describe(f"{data}[local]\nbatch_size = 16\nlr = 0.02\n")

    def lay_out_vector(self, values: int) -> None:
        """An experiment whose model is one vector of zeros, for clients that do not train."""
        vector_bundle(self.folder / "bundle", 10, values)
        self._describe("")

    def gap_to_simulation(self, overrides: dict[str, object]) -> float:
        """The largest difference in a weight between the served run and an undisturbed simulation of it."""
        served = fedort.Run(self.folder / "run")
        experiment = fedort.Experiment.load(
            self.folder / "experiment.toml", overrides | {"rounds": len(served.metrics)}
        )
        weights = served.weights()
        simulated = fedort.simulate(experiment, self.folder / "simulated", workers=1).weights()
        return max(float(abs(weights[name] - simulated[name]).max()) for name in weights)

    def _describe(self, tables: str) -> None:
        text = f'rounds = 1000000\nkeep_rounds = 2\n[model]\npath = "bundle"\n{tables}'
        (self.folder / "experiment.toml").write_text(text)


@contextmanager
def trial() -> Iterator[Trial]:
    running = Trial(Path(tempfile.mkdtemp(prefix="fedort-trial-")))
    try:
        yield running
    finally:
        for process in running.started:
            process.kill()
            process.wait()
        shutil.rmtree(running.folder)


def get(status: str, path: str) -> str:
    """What the status page at this address answers, whatever its status."""
    try:
        return OPENER.open(f"http://{status}/{path}").read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("the trial has stopped making progress")
        time.sleep(0.01)


def peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6
