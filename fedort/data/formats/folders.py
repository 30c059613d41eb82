"""Tells a folder of one site's data from a folder with an entry for each client."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from fedort.core.errors import InputError, listing
from fedort.data.formats.pictures import has_picture_suffix, is_hidden

log = logging.getLogger(__name__)

_ONE_FILE = re.compile(r"\.(npz|parquet|pq|(csv|tsv|tab)(\.gz)?)$", re.IGNORECASE)
_IDX = re.compile(r"[-.]idx\d(-ubyte)?(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)


def entries(folder: Path) -> list[Path]:
    """A folder's entries in sorted order, without hidden ones."""
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name))


def npy_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() == ".npy"]


def idx_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if _IDX.search(path.name) and path.is_file()]


def client_id(path: Path) -> str:
    """The id that a path gives its client: a file's name without its suffix, or a folder's name."""
    if path.is_dir():
        return path.resolve().name if path.name in ("", "..") else path.name
    return Path(re.sub(r"\.gz$", "", path.name, flags=re.IGNORECASE)).stem


def holds_clients(path: Path) -> bool:
    """Whether a path is a folder with an entry for each client."""
    if not path.is_dir():
        return False
    classes = sum(_is_class(entry) for entry in entries(path) if entry.is_dir())
    if any(_ONE_FILE.search(entry.name) for entry in entries(path)):
        return classes < 2  # a list of the pictures may lie beside them, as may a chart beside tables
    return not (classes or npy_files(path) or idx_files(path))


def client_files(folder: Path) -> dict[str, Path]:
    """Each client's file or folder by its id, in sorted order."""
    files: dict[str, Path] = {}
    others = []
    for path in entries(folder):
        if not (_is_site(path) if path.is_dir() else _ONE_FILE.search(path.name)):
            others.append(path.name)
        elif (first := files.setdefault(client_id(path), path)) != path:
            raise InputError(f"{folder}: {first.name} and {path.name} name the same client")
    if not files:
        raise InputError(
            f"{folder}: the folder has no data; it should hold an .npz, CSV, TSV or Parquet file for each "
            "client, or a subfolder for each class of pictures or each client"
        )
    if others:
        log.info("note: %s: left out, as no client's data: %s", folder, listing(others))
    return dict(sorted(files.items()))


def _is_site(folder: Path) -> bool:
    return bool(npy_files(folder) or idx_files(folder)) or any(map(_has_pictures, _subfolders(folder)))


def _is_class(folder: Path) -> bool:
    return _has_pictures(folder) and not any(map(_has_pictures, _subfolders(folder)))


def _has_pictures(folder: Path) -> bool:
    return any(has_picture_suffix(path.name) and not is_hidden(path.name) for path in folder.iterdir())


def _subfolders(folder: Path) -> Iterator[Path]:
    return (path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())
