"""The limit on a process's open files, which sockets and pipes count towards."""

import errno
import os
import re
import resource

# Matched by its text, which is all that loaders and child processes pass on. The machine-wide limit's
# message is the same, followed by "in system".
_RAN_OUT = re.compile(os.strerror(errno.EMFILE) + "(?! in system)")


def exhaustion(error: BaseException | None) -> BaseException | None:
    """Find the "too many open files" error in a chain of exceptions, if there is one."""
    return error if error is None or _RAN_OUT.search(str(error)) else exhaustion(error.__context__)


def limit() -> int:
    """How many files this process may have open."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def advice() -> str:
    """What the limit is, and how to raise it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    how = "as root " * (soft == hard) + "with ulimit -n, or with LimitNOFILE in a systemd unit"
    return f"this process may have only {soft} files and sockets open. Raise that limit {how}"
