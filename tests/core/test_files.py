from pathlib import Path

import pytest

from fedort import InputError
from fedort.core.files import cache_folder, lock, replacing, state_folder


def test_a_file_is_replaced_whole_or_not_at_all(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as file:
        file.write(b"old")
        assert not path.exists()
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(entry.name, entry.read_bytes()) for entry in tmp_path.iterdir()] == [("file", b"old")]


@pytest.mark.posix("release 1")
def test_a_lock_excludes_release_1_s_and_is_excluded_by_it(tmp_path):
    """Release 1 calls flock on the same file."""
    import fcntl

    with (tmp_path / "lock").open("a") as theirs:
        with lock(tmp_path / "lock"), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="in use"):
            lock(tmp_path / "lock", if_busy="in use")


@pytest.mark.parametrize(
    ("folder", "variable", "default"),
    [(cache_folder, "XDG_CACHE_HOME", ".cache"), (state_folder, "XDG_STATE_HOME", ".local/state")],
)
@pytest.mark.posix("release 1")
def test_the_user_s_folders_stay_where_they_were(monkeypatch, folder, variable, default):
    monkeypatch.setenv("HOME", "/home/ada")
    for value, parent in {"": f"/home/ada/{default}", "/elsewhere": "/elsewhere", "near": "near"}.items():
        monkeypatch.setenv(variable, value)
        assert folder() == Path(parent, "fedort")
