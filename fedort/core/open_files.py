"""The limit on a process's open files, which sockets and pipes count towards."""

import errno
import os
import re
import resource

# Loaders and child processes pass on only the system's words. Those for the whole machine's limit go on.
_RAN_OUT = re.compile(os.strerror(errno.EMFILE) + "(?! in system)")


def exhaustion(error: BaseException | None) -> BaseException | None:
    """The error, or the one that led to it, which says that the limit was reached."""
    return error if error is None or _RAN_OUT.search(str(error)) else exhaustion(error.__context__)


def limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def advice() -> str:
    """What the limit is, and how to raise it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    how = "as root " * (soft == hard) + "with ulimit -n, or with LimitNOFILE in a systemd unit"
    return f"this process may have only {soft} files and sockets open. Raise that limit {how}"
