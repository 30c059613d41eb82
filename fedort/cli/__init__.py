"""The `fedort` command."""

import errno
import os
import signal
import sys
import traceback
from contextlib import closing
from typing import NoReturn

import click

from fedort.cli import doctor, enroll, evaluation, importing, install, operating, partition, sweeps, terminal  # noqa: F401  (commands)
from fedort.cli.commands import fedort
from fedort.cli.interrupts import Interrupts
from fedort.core import open_files
from fedort.core.errors import FedortError, InputError
from fedort.core.system import system
from fedort.core.text import escaped

_BAD_PATH = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP}
_BAD_PATH |= {errno.EACCES, errno.EPERM, errno.EROFS}
_AS_IF_BY_SIGPIPE = 141


def main() -> NoReturn:
    """Run the command line. It exits with 0 on success, 2 on bad input and 1 on any other failure."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    terminal.set_up()
    interrupts = Interrupts()
    try:
        _invoke(interrupts)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        if not isinstance(error, click.exceptions.NoArgsIsHelpError):  # whose message is the help
            error.message = escaped(error.message)  # type: ignore[misc]
        error.show()
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        _fail("stopped; the same command goes on from here", 128 + (interrupts.number or signal.SIGINT))
    except BrokenPipeError:  # the reader of our output has gone, and the work is not done
        os._exit(_AS_IF_BY_SIGPIPE)
    except Exception as error:
        _report(error)
    sys.exit(0)


def _invoke(interrupts: Interrupts) -> None:
    try:
        with closing(interrupts), fedort.make_context("fedort", sys.argv[1:]) as context:
            fedort.invoke(context)
    except Exception:
        if interrupts.number:  # an interrupted import, say, fails with an error of its own
            raise KeyboardInterrupt from None
        raise


def _report(error: Exception) -> NoReturn:
    """Print one message for an error, and exit with its status."""
    if cause := open_files.exhaustion(error):  # first, since the error may blame an innocent file
        _fail(f"error: {cause}; {system.open_file_advice()}", 1)
    if isinstance(error, FedortError):
        _fail(f"error: {error.lines[0]}", 2 if isinstance(error, InputError) else 1, *error.lines[1:])
    if isinstance(error, MemoryError):
        _fail("error: out of memory", 1)
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        is_bad_name = place and error.errno == errno.EINVAL  # as Windows answers for a ? or a * in one
        status = 2 if error.errno in _BAD_PATH or is_bad_name else 1
        _fail(f"error: {place}{error.strerror or error}{system.advice_on(error)}", status)
    terminal.tell(
        *"".join(traceback.format_exception(error)).rstrip().split("\n"), level="fatal"
    )  # a bug in fedort
    sys.exit(1)


def _fail(message: str, status: int, *details: str) -> NoReturn:
    terminal.tell(f"fedort: {message}", *details, level="fatal")
    sys.exit(status)
