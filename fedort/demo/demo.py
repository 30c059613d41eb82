"""The whole job in small: a real server, and client processes that each hold some handwritten digits."""

import logging
import subprocess
import tempfile
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from fedort.core.errors import FedortError, InputError
from fedort.core.files import scratch_folder
from fedort.core.processes import cause_of_death, reap, spawn
from fedort.core.randomness import permutation
from fedort.demo.digits import load_digits
from fedort.run.callbacks import OnRound
from fedort.server.server import Server
from fedort.store.run import Run

log = logging.getLogger(__name__)

_EXPERIMENT = Path(__file__).with_name("experiment.toml").read_text(encoding="utf-8")
ROUNDS: int = tomllib.loads(_EXPERIMENT)["rounds"]
_SHARES = {"test": 360, "clients/north": 500, "clients/east": 400, "clients/south": 300, "clients/west": 237}


def run_demo(folder: Path, on_round: OnRound) -> tuple[Run, Path]:
    """Federate the digits in this folder. Returns the run, and the exported model's path."""
    experiment = _lay_out(folder)
    with ExitStack() as stack:
        server = stack.enter_context(
            Server(experiment, folder / "run", listen="127.0.0.1:0", on_round=on_round)
        )
        errors = stack.enter_context(tempfile.TemporaryFile())
        clients = []
        for data in sorted((folder / "clients").glob("*.npz")):
            arguments = ["client", "--server", server.address, "--data", data]
            state = stack.enter_context(scratch_folder("fedort-demo-"))
            clients.append(spawn("fedort.demo.device", [*arguments, "--state-dir", state], errors=errors))
            stack.callback(reap, clients[-1])
        run = _watch(server, clients, errors)
    return run, run.export(folder / "digits.onnx")


def _lay_out(folder: Path) -> Path:
    experiment = folder / "experiment.toml"
    ours = experiment.is_file() and experiment.read_text("utf-8", errors="replace").startswith(
        _EXPERIMENT.partition("[model]")[0]
    )
    if not ours and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(f"{folder}: the demo would overwrite what is there; name another folder with -o")
    (folder / "clients").mkdir(parents=True, exist_ok=True)
    if not ours:
        experiment.write_text(_EXPERIMENT, encoding="utf-8")
    images, labels = load_digits()
    parts = np.split(permutation(len(labels), 0, "demo"), np.cumsum(list(_SHARES.values()))[:-1])
    for name, rows in zip(_SHARES, parts, strict=True):
        np.savez(folder / f"{name}.npz", x=images[rows], y=labels[rows])
    log.info("wrote the experiment and each client's data to %s", folder)
    return experiment


def _watch(server: Server, clients: list[subprocess.Popen[bytes]], errors: IO[bytes]) -> Run:
    """Wait for the run, and fail if a client does: the server would wait for it for ever."""
    while True:
        try:
            return server.wait(timeout=0.2)
        except TimeoutError:
            for client in clients:
                if client.poll():
                    errors.seek(0)
                    last_words = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise FedortError(f"a demo client {cause_of_death(client)}: {last_words}") from None
