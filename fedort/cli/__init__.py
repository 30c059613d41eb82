"""The `fedort` command."""

import errno
import os
import signal
import sys
from contextlib import closing
from typing import NoReturn

import click

from fedort.cli import doctor, enroll, partition, research  # noqa: F401  (they add their commands to the group)
from fedort.cli.commands import fedort
from fedort.cli.interrupts import Interrupts
from fedort.core.errors import FedortError, InputError

_BAD_PATH = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP}
_BAD_PATH |= {errno.EACCES, errno.EPERM, errno.EROFS}


def main() -> NoReturn:
    """Exit with 0 on success, 2 on bad input and 1 on any other failure, with one message."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    interrupts = Interrupts()
    try:
        _invoke(interrupts)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except KeyboardInterrupt:
        _fail("stopped; the same command goes on from here", 128 + (interrupts.number or signal.SIGINT))
    except FedortError as error:
        _fail(f"error: {error}", 2 if isinstance(error, InputError) else 1)
    except BrokenPipeError:  # whoever was reading our output has seen enough, but the work is not done
        os._exit(128 + signal.SIGPIPE)
    except MemoryError:
        _fail("error: out of memory", 1)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"error: {place}{error.strerror or error}", 2 if error.errno in _BAD_PATH else 1)
    sys.exit(0)


def _invoke(interrupts: Interrupts) -> None:
    try:
        with closing(interrupts), fedort.make_context("fedort", sys.argv[1:]) as context:
            fedort.invoke(context)
    except Exception:
        if interrupts.number:  # an interrupted import, say, fails with an error of its own
            raise KeyboardInterrupt from None
        raise


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"fedort: {message}", err=True)
    sys.exit(status)
