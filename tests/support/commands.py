"""The `fedort` command, in processes of its own."""

import json
import os
import re
import subprocess
import sys
import time

import psutil

from tests.support.systems import IS_WINDOWS

PATIENCE = 120  # seconds, after which something is taken to hang
KILLED = 1 if IS_WINDOWS else -9  # the status after `Command.kill`
_AS_A_USER = {"PYTHONUTF8": "0"} if IS_WINDOWS else {}  # the tests run with it there, and users do not


def eventually(condition, what):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def as_options(overrides):
    return [word for key, value in overrides.items() for word in ("--set", f"{key}={json.dumps(value)}")]


class Command:
    def __init__(self, arguments, logs, environment, interpreter=sys.executable, **options):
        self._out, self._err = logs.with_suffix(".out"), logs.with_suffix(".err")
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [interpreter, *map(str, arguments)],
                env=os.environ | environment,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err} | options,
            )

    @property
    def stdout(self):
        return self._out.read_text("utf-8")

    @property
    def stderr(self):
        return self._err.read_text("utf-8")

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def says(self, pattern):
        """Wait for a match on stderr."""
        eventually(lambda: self.process.poll() is not None or re.search(pattern, self.stderr), pattern)
        match = re.search(pattern, self.stderr)
        assert match, self.stderr
        return match

    def exits(self, *statuses):
        assert self.process.wait(PATIENCE) in statuses, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def fails(self, *words, status=2):
        """It ends with one message, which holds all these words."""
        lines = self.exits(status).stderr.splitlines()
        assert [line for line in lines if line.startswith("fedort: ")] == lines[-1:] != [], self.stderr
        for word in words:
            assert str(word).replace(os.sep, "/") in lines[-1].replace(os.sep, "/")
        assert self.stdout == ""
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()


class Commands:
    """Starts commands, each with its temporary files in `scratch`, and kills those left at the end."""

    def __init__(self, folder):
        self.scratch = folder / "scratch"
        self.scratch.mkdir()
        self._folder = folder
        self._started = []

    @property
    def stderr(self):
        """Of all the commands so far."""
        return "".join(command.stderr for command in self._started)

    def python(self, *arguments, environment=None, **options):
        environment = {"TMPDIR": str(self.scratch)} | _AS_A_USER | (environment or {})
        self._started.append(
            Command(arguments, self._folder / str(len(self._started)), environment, **options)
        )
        return self._started[-1]

    def __call__(self, *arguments, **options):
        return self.python("-m", "fedort", *arguments, **options)

    def simulate(self, experiment, output, overrides=None, workers=1, **options):
        settings = as_options(overrides or {})
        return self("simulate", experiment, "-o", output, "--workers", workers, *settings, **options)

    def server(self, experiment, output, overrides, listen="127.0.0.1:0"):
        """The server and its address, once it listens."""
        server = self("server", experiment, "-o", output, "--listen", listen, *as_options(overrides))
        return server, server.says(r"listening on (\S+) ")[1]

    def client(self, address, data, *arguments, **options):
        return self("client", "--server", address, "--data", data, *arguments, **options)

    def clients(self, address, folder):
        return [self.client(address, path) for path in sorted(folder.glob("*.npz"))]

    def close(self):
        for command in self._started:
            command.kill()
