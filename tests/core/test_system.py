"""What `fedort.core.system` promises, on whichever system this is."""

import ast
import errno
import os
import shutil
import threading
from pathlib import Path

import pytest

from fedort import InputError
from fedort.core.files import is_locked, lock, remove, replacing
from fedort.core.system import system
from tests.support.permissions import is_private


def names_in(module):
    """The public functions with their parameters, the classes with their methods, and the constants."""

    def names(body):
        for node in body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                if not node.name.startswith("_"):
                    is_class = isinstance(node, ast.ClassDef)
                    yield node.name, tuple(sorted(names(node.body))) if is_class else ast.unparse(node.args)
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
                if not target.startswith(("_", "(_")):
                    yield target, None

    return dict(names(ast.parse(Path(system.__file__).with_stem(module).read_bytes()).body))


def test_every_system_has_the_same_names():
    assert names_in("windows") == names_in("posix")


def test_a_lock_is_exclusive_can_be_waited_for_and_lets_its_folder_be_copied(tmp_path):
    (path := tmp_path / "run/lock").parent.mkdir()
    waiter = threading.Thread(target=lambda: lock(path).close())
    assert not is_locked(path)
    with lock(path):
        waiter.start()
        assert is_locked(path)
        with pytest.raises(InputError, match="in use"):
            lock(path, if_busy="in use")
        assert path.read_bytes() == b""
        shutil.copytree(path.parent, tmp_path / "copy")
        waiter.join(0.1)
        assert waiter.is_alive()
    waiter.join()
    assert not is_locked(path)


def test_a_reader_only_delays_a_file_s_replacement_and_removal(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    threading.Timer(0.1, path.open("rb").close).start()
    with replacing(path) as file:
        file.write(b"new\n")
    assert path.read_bytes() == b"new\n"
    threading.Timer(0.1, path.open("rb").close).start()
    remove(path)
    assert not list(tmp_path.iterdir())


def test_a_secret_is_private_before_it_is_written(tmp_path):
    with replacing(tmp_path / "key", 0o600):
        assert is_private(*tmp_path.iterdir())
    assert is_private(tmp_path / "key")


@pytest.mark.posix("fcntl")
@pytest.mark.parametrize(("answer", "flushes"), [(0, ["full"]), (errno.ENOTSUP, ["full", "plain"])])
def test_macos_flushes_the_drive_where_the_file_system_can(tmp_path, monkeypatch, answer, flushes):
    """No power is cut here, so this looks at the calls, and answers them as macOS would."""
    calls = []

    def control(_, command):
        calls.append({51: "full"}[command])
        if answer:
            raise OSError(answer, os.strerror(answer))

    monkeypatch.setattr(system, "_FULL_SYNC", 51)
    monkeypatch.setattr("fcntl.fcntl", control)
    monkeypatch.setattr("os.fsync", lambda _: calls.append("plain"))
    with replacing(tmp_path / "file"):
        pass
    assert calls == 2 * flushes  # the file, and its folder
    answer = errno.EIO
    with pytest.raises(OSError, match="Input/output"):
        system.sync(tmp_path)


RAISE_THE_LIMIT = """
import resource
from fedort.core.system import system
kind, real = resource.RLIMIT_NOFILE, resource.getrlimit
hard = min(real(kind)[1], 1000)
resource.setrlimit(kind, (64, hard))
# As on macOS, the hard limit is said to be infinite, and the kernel refuses what is over its own.
resource.getrlimit = lambda kind: (real(kind)[0], resource.RLIM_INFINITY)
resource.setrlimit = lambda kind, limits, real=resource.setrlimit: real(kind, (limits[0], hard))
system.raise_open_file_limit()
print(system.open_file_limit())
"""


@pytest.mark.posix("a limit on open files")
def test_the_file_limit_is_raised_though_the_hard_limit_is_refused(cli):
    assert cli.python("-c", RAISE_THE_LIMIT).exits(0).stdout == "512\n"
