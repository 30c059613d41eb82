"""Loopback as the only network, since Flower and Ray reach out by default."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

_UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_OUTSIDE = "BENCH_OUTER_NETWORK"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def isolate() -> str | None:
    """Start this program again in a network namespace of its own. There, None; otherwise, the obstacle."""
    network = os.readlink("/proc/self/ns/net")  # noqa: PTH115
    if os.environ.get(_OUTSIDE, network) != network:
        with socket.socket() as control:
            fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
        return None
    if not shutil.which(_UNSHARE[0]):
        return "there is no unshare command"
    attempt = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    if attempt.returncode == 0:
        again = [*_UNSHARE, sys.executable, *sys.orig_argv[1:]]
        os.execvpe(again[0], again, os.environ | {_OUTSIDE: network})
    return attempt.stderr.strip() or "unshare failed"
