"""Chooses the reader for a path or a Python object."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Protocol

from fedort.config.experiment import PASSED
from fedort.config.settings import BUILTIN_DATA, DETECTED, DataSettings, TextFormat
from fedort.core.errors import InputError, listing
from fedort.data.examples import Examples
from fedort.data.formats import folders, indexable
from fedort.data.formats.arrays import ArrayExamples
from fedort.data.formats.fashion_mnist import read_fashion_mnist
from fedort.data.formats.leaf import from_leaf, is_leaf
from fedort.data.formats.mapped import is_idx, read_idx, read_npy
from fedort.data.formats.npz import Npz, SplitArrays
from fedort.data.formats.pictures import PictureExamples, has_picture_suffix
from fedort.data.formats.tables import frames
from fedort.data.formats.tables.delimited import read_columns
from fedort.data.formats.tables.parquet import read_parquet
from fedort.data.formats.tables.records import as_table, read_json
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.formats.tables.workbook import SIGNATURES, read_workbook
from fedort.data.formats.unpacking import open_unpacked
from fedort.data.text.prose import ProseExamples

log = logging.getLogger(__name__)


class Indexable(Protocol):
    """A data set with a length and numbered items, such as PyTorch's."""

    def __len__(self) -> int: ...

    def __getitem__(self, at: Any, /) -> Any: ...


# A path or built-in name, arrays by name, the pair (x, y), a data frame, or a dataset with numbered items.
Source = str | os.PathLike[str] | Mapping[str, Any] | tuple[Any, Any] | Indexable
Split = Literal["train", "test"]

IN_MEMORY = "the data"
_LABEL_WORDS = {"x": "y", "X": "y", "images": "labels", "features": "labels", "inputs": "targets"}
_INPUT_WORD = re.compile(rf"(?<![A-Za-z])({'|'.join(_LABEL_WORDS)})(?![A-Za-z])")


def read(
    source: Source,
    split: Split = "train",
    root: str | None = None,
    name: str = IN_MEMORY,
    text_format: TextFormat = DETECTED,
) -> Examples:
    """Open any source of data as examples.

    `split` chooses within built-in data and a folder of IDX files, and `root` is where built-in data lies.
    `name` is what messages call data that is not in a file.
    """
    if isinstance(source, str) and source == PASSED:
        raise InputError(f"the experiment's data.{split} was passed in Python; pass it again")
    if isinstance(source, str) and source in BUILTIN_DATA:
        return ArrayExamples(read_fashion_mnist(split, root), source, "built-in data", grey=True)
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        return _read_folder(path, split) if path.is_dir() else _read_file(path, split, text_format)
    return _read_object(source, name)


def makes_items(source: Source) -> bool:
    """Whether a source runs code of its own for each item, so that two readings of it may differ."""
    is_plain = isinstance(source, str | os.PathLike | Mapping) or type(source) in (list, tuple)
    return not (is_plain or frames.is_frame(source))


def read_test(settings: DataSettings) -> Examples | None:
    """An experiment's test data, if it has any."""
    if not settings.test:
        return None
    return read(settings.test, "test", settings.root, text_format=settings.text_format)


def read_sites(folder: Path, text_format: TextFormat, split: Split = "train") -> dict[str, Examples]:
    """Each client's examples in a folder, by its id.

    A file such as notes.txt is left out, unless it is a table with most of the other clients' columns.
    """
    files, others = folders.client_files(folder, bool(text_format.plain_text))
    sure = {
        c: p for c, p in files.items() if not (folders.may_be_notes(p) or folders.may_be_prose(p))
    } or files
    sites = {client: read(path, split, text_format=text_format) for client, path in sure.items()}
    first = next(iter(sites.values()))
    columns = first.table.headings if isinstance(first, TableExamples) else []
    for client in sorted(files.keys() - sure.keys()):
        others.append(files[client].name)
        with suppress(InputError):
            found = read(files[client], split, text_format=text_format)
            if isinstance(found, TableExamples) and 2 * sum(c in found.table for c in columns) > len(columns):
                sites[client] = found
                others.pop()
    if others:
        log.info("note: %s: left out, as no client's data: %s", folder, listing(sorted(others)))
    return dict(sorted(sites.items()))


def _read_file(path: Path, split: Split, text_format: TextFormat = DETECTED) -> Examples:
    """Choose a reader by the file's suffix and first bytes. Anything unrecognised is a text table."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return ArrayExamples(SplitArrays.of(Npz(path), split), str(path), "an .npz archive")
    if text_format.plain_text and folders.may_be_prose(path):
        return ProseExamples(path, text_format)
    with open_unpacked(path) as file:
        start = file.read(8)
    if suffix == ".npy" or start.startswith(b"\x93NUMPY"):
        arrays = {"x": read_npy(path), "y": read_npy(_labels_file(path))}
        return ArrayExamples(arrays, str(path), ".npy arrays")
    if suffix in (".parquet", ".pq") or start.startswith(b"PAR1\x15"):
        return TableExamples(read_parquet(path), folder=path.parent)
    if is_idx(start):
        arrays = {"x": read_idx(path), "y": read_idx(_labels_file(path))}
        return ArrayExamples(arrays, str(path), "IDX arrays", grey=start[3] == 3)
    if suffix in (".pkl", ".pickle", ".pt", ".pth") or re.match(rb"\x80[\x02-\x05]", start):
        raise InputError(
            f"{path}: a pickle can run code, so it is never read; save the data as .npz or Parquet"
        )
    if start.startswith(SIGNATURES):
        return TableExamples(read_workbook(path, text_format), folder=path.parent)
    if folders.is_json(path):
        values = read_json(path, text_format)
        if len(values) == 1 and is_leaf(values[0][1]):
            return from_leaf([values[0][1]], str(path))
        return TableExamples(as_table(path, values), folder=path.parent)
    if suffix in (".xml", ".h5", ".hdf5", ".mat", ".feather", ".arrow", ".tfrecord"):
        raise InputError(f"{path}: {suffix} files are not read; save the data as CSV, Parquet or .npz")
    if has_picture_suffix(path.name):
        raise InputError(f"{path}: this is one picture; name a folder with a subfolder for each class")
    return TableExamples(read_columns(path, text_format), folder=path.parent)


def _labels_file(inputs: Path) -> Path:
    """Find the labels' file beside a file of inputs, such as train_y.npy for train_x.npy."""
    name = _INPUT_WORD.sub(lambda word: _LABEL_WORDS[word[1]], inputs.name)
    if name == inputs.name:
        raise InputError(
            f"{inputs}: one array cannot hold both examples and labels; name a file such as train_x.npy that "
            "has train_y.npy beside it, or a folder with x.npy and y.npy"
        )
    name = re.sub(r"idx\d", "idx1", name)
    options = {name.lower(), f"{name.lower()}.gz", name.lower().removesuffix(".gz")}
    for path in folders.entries(inputs.parent):
        if path.name.lower() in options:
            return path
    raise InputError(f"{inputs}: its labels should be beside it, in {name}")


def _read_folder(folder: Path, split: Split) -> Examples:
    if files := folders.leaf_files(folder):
        return from_leaf([value for path in files for _, value in read_json(path, DETECTED)], str(folder))
    if folders.holds_clients(folder):
        some = listing(path.name for path in folders.entries(folder))
        if not any(has_picture_suffix(path.name) for path in folder.glob("*/**/*")):
            raise InputError(
                f"{folder}: this is a folder, but not one of .npy files, of IDX files, or of pictures with a "
                f"subfolder for each class; it has {some}"
                + ". For a test file at each site, set data.site_test"
                * (split == "test")
            )
    elif files := folders.npy_files(folder):
        arrays = {"x" if path.stem == "X" else path.stem: read_npy(path) for path in files}
        return ArrayExamples(arrays, str(folder), ".npy arrays")
    elif files := [path for path in folders.idx_files(folder) if _INPUT_WORD.search(path.name)]:
        chosen = [path for path in files if bool(re.search("t10k|test", path.name)) == (split == "test")]
        if len({path.name.removesuffix(".gz") for path in chosen}) != 1:
            raise InputError(
                f"{folder}: name the IDX file to {split} on, of {listing(p.name for p in files)}"
            )
        return _read_file(chosen[0], split)
    return PictureExamples(folder)


def _read_object(source: Any, name: str) -> Examples:
    if frames.is_frame(source):
        return TableExamples(frames.from_columns(frames.columns_of(source), name))
    if isinstance(source, Mapping):
        return ArrayExamples(source, name, "arrays in memory")
    if isinstance(source, tuple | list) and len(source) == 2 and not _is_item(source[0], source):
        if frames.is_frame(source[0]):
            return TableExamples(frames.from_pair(source[0], source[1], name))
        return ArrayExamples({"x": source[0], "y": source[1]}, name, "arrays in memory")
    if not (hasattr(source, "__len__") and hasattr(source, "__getitem__")) or hasattr(source, "dtype"):
        raise InputError(
            "data must be a path, a dict of arrays, a pair (x, y), a data frame or a dataset with numbered "
            f"items, not {type(source).__name__}"
        )
    if not len(source):
        raise InputError(f"{name}: there are no examples")
    if indexable.is_row(source[0]):
        own = {str(key): indexable.own_classes(source, key) for key in source[0]}
        return TableExamples(frames.from_columns(indexable.as_columns(source), name), own)
    return indexable.IndexableExamples(source, name)


def _is_item(first: object, pair: object) -> bool:
    """Whether a two-item list or tuple holds two examples, and is not the pair (x, y)."""
    return isinstance(first, Mapping) or (isinstance(pair, list) and isinstance(first, tuple))
