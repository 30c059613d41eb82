"""Reads NumPy's .npz archives.

NumPy parses each array, but `numpy.load` is not used: it keeps the file open, which a folder of thousands of
clients cannot afford, and it skips the checksum of an array whose damaged header makes it shorter.
"""

import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.data.formats.mapped import PICKLED
from fedort.data.formats.unpacking import check_expansion

_SPLIT = re.compile(r"^(train|test)(?:ing)?[_-]|[_-](train|test)$", re.IGNORECASE)
_USUAL = dict.fromkeys(("x", "images", "data", "features", "inputs"), "x") | dict.fromkeys(
    ("y", "labels", "label", "targets"), "y"
)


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


class SplitArrays(Mapping[str, Array]):
    """One split of an archive with arrays such as train_images or x_test, under the names x and y.

    The training arrays' own names lead here too, so that `data.features` and `data.target` suit both splits.
    """

    def __init__(self, archive: Npz, split: str) -> None:
        self._archive = archive
        marked = {name: _SPLIT.sub("", name) for name in archive if _SPLIT.search(name)}
        own = {stem: name for name, stem in marked.items() if split in name.lower()}
        own = own or {stem: name for name, stem in marked.items()}  # a file of only the other split
        self._listed = {_USUAL.get(stem.lower(), stem): name for stem, name in own.items()}
        self._names = self._listed | own | {name: own[stem] for name, stem in marked.items() if stem in own}

    @classmethod
    def of(cls, archive: Npz, split: str) -> Mapping[str, Array]:
        """The split, or the whole archive if it is not divided."""
        is_divided = sum(bool(_SPLIT.search(name)) for name in archive) > 1 and not {"x", "target"} & {
            *archive
        }
        return cls(archive, split) if is_divided else archive

    def __getitem__(self, name: str) -> Array:
        return self._archive[self._names.get(name, name)]

    def __contains__(self, name: object) -> bool:
        return name in self._names or name in self._archive

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)
