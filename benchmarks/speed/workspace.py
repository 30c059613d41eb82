"""Sets up each turn with its data, an empty folder and a clean environment, and runs it."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import fedort
from benchmarks.isolation import TELEMETRY_OFF
from benchmarks.speed.contenders.architectures import BUILT_IN
from benchmarks.speed.contenders.job import Job
from benchmarks.speed.peers import STOCK
from benchmarks.speed.plan import Entry
from benchmarks.speed.turn import Turn, take_turn
from benchmarks.speed.workloads import WORKLOADS
from fedort.config.settings import ModelSettings
from fedort.data.formats.fashion_mnist import read_fashion_mnist
from fedort.preparation.builtin import builtin_model

ROOT = Path(__file__).parents[2]


class Workspace:
    def __init__(self, folder: Path, peers: Path) -> None:
        self._folder, self._peers = folder, peers

    def run(self, entry: Entry) -> Turn:
        workload, job = WORKLOADS[entry.workload], entry.job
        job = (
            self._exported(job)
            if workload.is_paper
            else self._with_data(job)
            if workload.uses_fashion_mnist
            else job
        )
        if workload.steps(job) and not entry.contender.is_peer and not job.bundle.exists():
            model = {"path": job.model_file} if workload.is_paper else {"name": job.model}
            fedort.prepare({"rounds": 1, "model": model}, job.bundle)
        python = self._peers / "bin" / "python" if entry.contender.is_peer else Path(sys.executable)
        # Ray's sockets need a short path, and durable commits need a real disk, which /tmp may not be.
        with (
            tempfile.TemporaryDirectory() as scratch,
            tempfile.TemporaryDirectory(dir=self._folder) as folder,
        ):
            launch = entry.contender.launch(job, Path(folder), python)
            environment = _environment(python, Path(folder), scratch) | job.as_environment()
            if job.device == "cpu":
                environment["CUDA_VISIBLE_DEVICES"] = ""
            if entry.contender.on_stock:
                environment["PYTHONPATH"] += f"{os.pathsep}{self._peers / STOCK}"
            return take_turn(launch, job.rounds, Path(folder), environment)

    def _exported(self, job: Job) -> Job:
        """Have PyTorch write one of the papers' models, and its data."""
        job = replace(job, data=str(self._folder / f"{job.model}-{job.width}-{job.size}-{job.examples}"))
        if not Path(job.data).exists():
            Path(job.data).mkdir()
            command = [
                self._peers / "bin" / "python",
                "-m",
                "benchmarks.speed.contenders.paper_steps",
                "export",
            ]
            subprocess.run(
                command, cwd=ROOT, env=os.environ | replace(job, device="cpu").as_environment(), check=True
            )
        return job

    def _with_data(self, job: Job) -> Job:
        """Write the model's initial weights, and decoded Fashion-MNIST, repeated if the job needs more."""
        copies = -(-job.examples // Job.examples)
        job = replace(job, data=str(self._folder / f"data-{copies}"))
        if not Path(job.data).exists():
            Path(job.data).mkdir()
            for split, count in ("train", copies), ("test", 1):
                examples = read_fashion_mnist(split, None)
                np.save(job.file(split, "x"), np.concatenate([examples["x"]] * count))
                np.save(job.file(split, "y"), np.tile(examples["y"].astype(np.int64), count))
        if job.model in BUILT_IN and not job.weights_file.exists():
            tensors = builtin_model(ModelSettings(name=job.model), seed=0).graph.initializers.values()
            np.savez(job.weights_file, *(tensor.const_value.numpy() for tensor in tensors))
        os.sync()  # otherwise fedort's first checkpoint would wait for these writes
        return job


def _environment(python: Path, folder: Path, scratch: str) -> dict[str, str]:
    """A turn's environment variables. Its cache holds only downloads, so fedort must prepare its model."""
    downloads, cache = Path("fedort", "fashion-mnist"), folder / "cache"
    (cache / downloads).parent.mkdir(parents=True)
    (cache / downloads).symlink_to(
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", downloads)
    )
    own = {
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTHONDONTWRITEBYTECODE": "",
        "TMPDIR": scratch,
        "XDG_CACHE_HOME": str(cache),
        "FLWR_LOG_LEVEL": "ERROR",
        "FLWR_HOME": str(folder / "flower"),
    }
    return os.environ | TELEMETRY_OFF | own
