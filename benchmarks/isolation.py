"""Runs Python in a new network namespace that has only loopback, since Flower and Ray reach out by default.

Usage: python benchmarks/isolation.py PYTHON_ARGUMENTS

The benchmarks and the tests both use it. It needs Linux, and imports only the standard library.
"""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

TELEMETRY_OFF = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
_NAMESPACE_VARIABLE = "ISOLATED_NETWORK_NAMESPACE"
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


def obstacle() -> str | None:
    """Why this machine cannot make a network namespace, or None if it can."""
    if not shutil.which(_UNSHARE[0]):
        return "there is no unshare command"
    attempt = subprocess.run([*_UNSHARE, "true"], capture_output=True, text=True)
    return (attempt.stderr.strip() or "unshare failed") if attempt.returncode else None


def is_isolated() -> bool:
    """Whether this process is in a namespace that this script made."""
    return _NAMESPACE_VARIABLE in os.environ and os.environ[_NAMESPACE_VARIABLE] == _namespace()


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")  # noqa: PTH115


if __name__ == "__main__":
    if sys.argv[1:2] != ["--inside"]:
        os.execvp(_UNSHARE[0], [*_UNSHARE, sys.executable, __file__, "--inside", *sys.argv[1:]])
    with socket.socket() as control:  # loopback is down in a new namespace
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    environment = os.environ | TELEMETRY_OFF | {_NAMESPACE_VARIABLE: _namespace()}
    os.execve(sys.executable, [sys.executable, *sys.argv[2:]], environment)
