"""Reads NumPy's .npz archives.

NumPy parses each array, but `numpy.load` is not used: it keeps the file open, which a folder of thousands of
clients cannot afford, and it skips the checksum of an array whose damaged header makes it shorter.
"""

import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.formats.mapped import PICKLED
from fedort.data.formats.unpacking import check_expansion


class Npz(Mapping[str, Array]):
    """An archive's arrays by name. Each is read on demand, so unused ones may hold anything."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with zipfile.ZipFile(path) as archive:
                members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        except OSError as error:
            raise InputError(f"{path}: {error.strerror or error}") from None
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise InputError(f"{path}: not an .npz archive, or a damaged one; see numpy.savez") from None
        self._names = [member.filename[:-4] for member in members]
        # A member is never read past its stated size.
        check_expansion(path, path.stat().st_size, sum(member.file_size for member in members))

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        try:
            with zipfile.ZipFile(self._path) as archive, archive.open(f"{name}.npy") as member:
                array: Array = np.lib.format.read_array(member, allow_pickle=False)
                if member.read(1):  # the archive's checksum is checked only on reaching the end
                    raise ValueError("it is damaged")
                return array
        except MemoryError:
            raise InputError(f"{self._path}: array {name} does not fit in memory") from None
        except Exception as error:  # damage shows as an error of the archive, its codec or the header
            cause = PICKLED if "pickle" in str(error) else error
            raise InputError(f"{self._path}: array {name} cannot be read: {cause}") from None

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
