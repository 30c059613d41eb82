"""Recognizes the error of a process that has too many files, sockets and pipes open."""

import errno
import os
import re

# Matched by its text, which is all that loaders and child processes pass on. The machine-wide limit's
# message is the same, followed by "in system".
_RAN_OUT = re.compile(os.strerror(errno.EMFILE) + "(?! in system)")


def exhaustion(error: BaseException | None) -> BaseException | None:
    """Find the "too many open files" error in a chain of exceptions, if there is one."""
    return error if error is None or _RAN_OUT.search(str(error)) else exhaustion(error.__context__)
