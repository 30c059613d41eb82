"""Tells a folder of one site's data from a folder with an entry for each client."""

import re
from collections.abc import Iterator
from pathlib import Path

from fedort.core.errors import InputError
from fedort.core.file_names import from_file_name
from fedort.data.formats.pictures import has_picture_suffix, is_hidden

_ONE_FILE = re.compile(r"\.(npz|parquet|pq|(csv|tsv|tab)(\.gz)?)$", re.IGNORECASE)
_WORKBOOK_OR_LINES = re.compile(r"\.(xls[xmb]?|ods|(jsonl|ndjson)(\.gz)?)$", re.IGNORECASE)
_ANY_TEXT = re.compile(r"\.(data|dat|txt|json)(\.gz)?$", re.IGNORECASE)  # which may hold notes instead
_PROSE = re.compile(r"\.(txt|md)(\.gz)?$", re.IGNORECASE)
_JSON = re.compile(r"\.(jsonl?|ndjson)(\.gz)?$", re.IGNORECASE)
_NOTES = re.compile(
    r"(read.?me|licen[sc]e|sources?|notes?|requirements|citation|index|metadata)\.", re.IGNORECASE
)
_LEAF = re.compile(rb'\s*{\s*"(users|num_samples|user_data|hierarchies)"')
_IDX = re.compile(r"[-.]idx\d(-ubyte)?(\.gz)?$|\.idx(\.gz)?$", re.IGNORECASE)


def entries(folder: Path) -> list[Path]:
    """A folder's entries without hidden ones, sorted as text, since Windows' paths would ignore case."""
    return sorted((path for path in folder.iterdir() if not is_hidden(path.name)), key=str)


def npy_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.suffix.lower() == ".npy"]


def idx_files(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if _IDX.search(path.name) and path.is_file()]


def is_json(path: Path) -> bool:
    return bool(_JSON.search(path.name))


def may_be_notes(path: Path) -> bool:
    return bool(_ANY_TEXT.search(path.name)) and path.is_file()


def may_be_prose(path: Path) -> bool:
    return bool(_PROSE.search(path.name)) and path.is_file()


def leaf_files(folder: Path) -> list[Path]:
    """A folder's files, if they are all LEAF's, which spreads one data set over several."""
    for path in (files := entries(folder)):
        if path.suffix != ".json" or not path.is_file():
            return []
        with path.open("rb") as file:
            if not _LEAF.match(file.read(64)):
                return []
    return files


def client_id(path: Path) -> str:
    """The id that a path gives its client: a file's name without its suffix, or a folder's name."""
    if path.is_dir():
        return from_file_name(path.resolve().name if path.name in ("", "..") else path.name)
    return from_file_name(Path(re.sub(r"\.gz$", "", path.name, flags=re.IGNORECASE)).stem)


def holds_clients(path: Path) -> bool:
    """Whether a path is a folder with an entry for each client."""
    if not path.is_dir() or leaf_files(path):
        return False
    classes = sum(_is_class(entry) for entry in entries(path) if entry.is_dir())
    if any(_ONE_FILE.search(entry.name) for entry in entries(path)):
        return classes < 2  # a list of the pictures may lie beside them, as may a chart beside tables
    return not (classes or npy_files(path) or idx_files(path))


def client_files(folder: Path, with_prose: bool = False) -> tuple[dict[str, Path], list[str]]:
    """Each client's file or folder by its id, and the names of the other entries."""
    files: dict[str, Path] = {}
    others = []
    for path in sorted(entries(folder), key=may_be_notes):
        is_data = (
            _is_site(path)
            if path.is_dir()
            else _ONE_FILE.search(path.name) or _WORKBOOK_OR_LINES.search(path.name)
        )
        is_unsure = may_be_notes(path) or (with_prose and may_be_prose(path))
        if not (is_data or (is_unsure and not _NOTES.match(path.name) and client_id(path) not in files)):
            others.append(path.name)
        elif (first := files.setdefault(client_id(path), path)) != path:
            raise InputError(f"{folder}: {first.name} and {path.name} name the same client")
    if not files:
        raise InputError(
            f"{folder}: the folder has no data; it should hold a table or an .npz file for each "
            "client, or a subfolder for each class of pictures or each client"
        )
    return files, others


def _is_site(folder: Path) -> bool:
    return bool(npy_files(folder) or idx_files(folder)) or any(map(_has_pictures, _subfolders(folder)))


def _is_class(folder: Path) -> bool:
    return _has_pictures(folder) and not any(map(_has_pictures, _subfolders(folder)))


def _has_pictures(folder: Path) -> bool:
    return any(has_picture_suffix(path.name) and not is_hidden(path.name) for path in folder.iterdir())


def _subfolders(folder: Path) -> Iterator[Path]:
    return (path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())
