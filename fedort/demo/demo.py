"""The whole job in small: a real server, and client processes that each hold some handwritten digits."""

import itertools
import logging
import subprocess
import tempfile
import time
import tomllib
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from fedort.core.errors import FedortError, InputError
from fedort.core.files import scratch_folder
from fedort.core.processes import cause_of_death, reap, spawn
from fedort.core.randomness import permutation
from fedort.demo.digits import load_digits
from fedort.rounds.messages import Metrics
from fedort.run.callbacks import OnRound
from fedort.server.server import Server
from fedort.store.run import Run, is_run

log = logging.getLogger(__name__)

_EXPERIMENT = Path(__file__).with_name("experiment.toml").read_text(encoding="utf-8")
ROUNDS: int = tomllib.loads(_EXPERIMENT)["rounds"]
_SECONDS_TO_WATCH = 0.7  # for each round with a visitor, who could not follow fifteen in a second
_SHARES = {"test": 360, "clients/north": 500, "clients/east": 400, "clients/south": 300, "clients/west": 237}


def run_demo(
    folder: Path,
    on_round: OnRound,
    web: str | None = None,
    insecure: bool = False,
    invite: Callable[[str], object] = print,
) -> tuple[Run, Path]:
    """Federate the digits in this folder. Returns the run, and the exported model's path.

    With `web`, one client is left to a browser, and `invite` is given the page's address.
    """
    experiment, files = _lay_out(folder), sorted((folder / "clients").glob("*.npz"))

    def slowly(metrics: Metrics) -> object:
        time.sleep(_SECONDS_TO_WATCH)
        return on_round(metrics)

    output = _unfinished_run(folder) if web else folder / "run"
    hook = slowly if web else on_round
    server = Server(experiment, output, listen="127.0.0.1:0", web=web, insecure=insecure, on_round=hook)
    if server._host.web:
        server._host.web.demo = _for_the_tab(files.pop())
    with ExitStack() as stack:
        stack.enter_context(server)
        if server.web_url:
            invite(server.web_url)
        errors = stack.enter_context(tempfile.TemporaryFile())
        clients = []
        for data in files:
            arguments = ["client", "--server", server.address, "--data", data]
            state = stack.enter_context(scratch_folder("fedort-demo-"))
            clients.append(spawn("fedort.demo.device", [*arguments, "--state-dir", state], errors=errors))
            stack.callback(reap, clients[-1])
        run = _watch(server, clients, errors)
    return run, run.export(folder / "digits.onnx")


def _unfinished_run(folder: Path) -> Path:
    """A folder for the run, since an earlier demo's would leave a visitor nothing to do."""
    folders = (folder / ("run" if number == 1 else f"run-{number}") for number in itertools.count(1))
    return next(path for path in folders if not is_run(path) or len(Run(path).metrics) < ROUNDS)


def _for_the_tab(path: Path) -> dict[str, object]:
    with np.load(path) as data:
        return {
            "id": path.stem,
            "shape": data["x"].shape,
            "x": data["x"].ravel().tolist(),
            "y": data["y"].tolist(),
        }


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
