"""Runs one contender on one job, and times its rounds by the lines that it prints."""

import os
import re
import select
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.speed.contenders.job import OUTPUT
from benchmarks.speed.usage import MemoryWatch, cpu_seconds, descendants

PATIENCE = 900  # seconds for one round
_ROUND = re.compile(r"(?:\S+ )?round (\d+)/\d+(?:.*test_accuracy (\S+))?")  # a server gives the time first

Command = Sequence[object]


class Failed(Exception):
    pass


@dataclass(frozen=True)
class Launch:
    """Commands to start together. The first is the server, if there is one."""

    commands: list[Command]
    check: Callable[[], None] | None = None  # verifies their output, after they have exited


@dataclass(frozen=True)
class Turn:
    """The measurements of one run."""

    ends: list[float]  # of each round, in seconds after the launch
    cpu_seconds: float  # the mean of the rounds after the first
    megabytes: float
    server_megabytes: float
    accuracy: float | None


def take_turn(launch: Launch, rounds: int, folder: Path, environment: Mapping[str, str]) -> Turn:
    """Run the commands. All descendants of this process are measured, and killed afterwards."""
    with ExitStack() as stack:
        os.mkfifo(folder / OUTPUT)
        pipe = os.open(folder / OUTPUT, os.O_RDWR)
        stack.callback(os.close, pipe)
        options = {"stdin": subprocess.DEVNULL, "stdout": pipe, "stderr": pipe, "process_group": 0}
        started: list[subprocess.Popen[bytes]] = []
        stack.callback(_end_all, started)
        began = time.perf_counter()
        for command in launch.commands:
            started.append(subprocess.Popen([*map(str, command)], cwd=folder, env=environment, **options))
        ends, cpu, accuracy = [], [], None
        with closing(MemoryWatch(started[0].pid)) as memory:
            for accuracy in _rounds(pipe, started, rounds):  # noqa: B007
                ends.append(time.perf_counter() - began)
                if len(ends) in (1, rounds):
                    cpu.append(cpu_seconds())
        if launch.check:
            if statuses := [status for process in started if (status := process.wait(PATIENCE))]:
                raise Failed(f"a process exited with status {statuses[0]} after the last round")
            launch.check()
    return Turn(ends, (cpu[1] - cpu[0]) / (rounds - 1), memory.total, memory.server, accuracy)


def _rounds(output: int, started: list[subprocess.Popen[bytes]], rounds: int) -> Iterator[float | None]:
    """Yields at the end of each round, with the accuracy if it was printed."""
    text, read_to, done, deadline = "", 0, 0, time.monotonic() + PATIENCE
    while done < rounds:
        statuses = [process.poll() for process in started]  # before reading, so that no output is missed
        if select.select([output], [], [], 0.5)[0]:
            text += os.read(output, 2**16).decode(errors="replace")
        elif any(statuses) or statuses[0] is not None:
            raise Failed(f"a process ended in round {done + 1}:\n{text[-3000:]}")
        lines, read_to = text[read_to:].split("\n")[:-1], text.rfind("\n") + 1
        for match in map(_ROUND.match, lines):
            if match and int(match[1]) == done + 1:
                done, deadline = done + 1, time.monotonic() + PATIENCE
                yield match[2] and float(match[2])
        if time.monotonic() > deadline:
            raise Failed(f"round {done + 1} has not ended in {PATIENCE} s:\n{text[-3000:]}")


def _end_all(started: list[subprocess.Popen[bytes]]) -> None:
    while left := descendants():
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in started:
            process.wait()
        psutil.wait_procs(left, timeout=1)
