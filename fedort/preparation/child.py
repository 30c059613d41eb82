"""Prepares a model apart from the caller, so that a crash in ORT becomes a refusal."""

import importlib
import sys
import tempfile
import traceback
from contextlib import suppress
from multiprocessing import Pipe

import msgspec

from fedort.core.errors import FedortError, InputError
from fedort.core.processes import cause_of_death, follow_parent, reap, spawn
from fedort.core.system import system

_ERRORS = {"input": InputError, "other": FedortError}


def run_apart(module: str, subject: str, *arguments: object) -> None:
    """Call `main` of a module of this package in a child process, and raise whatever error that reports.

    `subject` names what is being prepared, for messages.
    """
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile() as noise:  # ORT prints whatever its log level
        with theirs:
            process = spawn(__name__, [theirs.fileno()], [theirs.fileno()], errors=noise)
        try:
            activity = "starting"
            with suppress(EOFError, ConnectionError):
                ours.send_bytes(msgspec.json.encode([module, subject, arguments]))
                while True:
                    kind, text = msgspec.json.decode(ours.recv_bytes())
                    if kind == "done":
                        return
                    if kind in _ERRORS:
                        raise _ERRORS[kind](text)
                    activity = text
            death = cause_of_death(process)
            if activity == "starting":
                noise.seek(0)
                last_words = noise.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise FedortError(f"the process that prepares models {death}: {last_words}")
            raise InputError(
                f"{subject}: ONNX Runtime {death} while {activity}. "
                "Export the model without that part, or check that memory did not run out"
            )
        finally:
            reap(process)


def main(pipe: str) -> None:
    follow_parent()
    from fedort.preparation.tracing.trace import watchers

    connection, activities = system.PipeEnd(int(pipe)), ["starting"]

    def tell(kind: str, text: str = "") -> None:
        connection.send_bytes(msgspec.json.encode([kind, text]))

    def note(activity: str) -> None:
        activities[0] = activity
        tell("doing", activity)

    module, subject, arguments = msgspec.json.decode(connection.recv_bytes())
    work = importlib.import_module(f"fedort.preparation.{module}").main
    watchers.append(note)
    try:
        work(*arguments)
    except FedortError as error:
        tell("input" if isinstance(error, InputError) else "other", str(error))
    except OSError as error:
        tell("other", f"{error.filename or subject}: {error.strerror}")
    except Exception as error:  # a graph so malformed that one of our own assumptions failed
        cause = " ".join(traceback.format_exception_only(error)[-1].split())[:300]
        tell("input", f"{subject}: the model is malformed or unsupported; while {activities[0]}: {cause}")
    else:
        tell("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
