"""Safetensors files of named arrays and JSON metadata, each with a checksum."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors

from fedort.core.arrays import Array
from fedort.core.files import replacing
from fedort.core.system import system
from fedort.store.checksums import reading, with_checksum
from fedort.store.documents import parse_versioned

SUFFIX = ".safetensors"
FORMAT = 2


def numbered(folder: Path, number: int) -> Path:
    return folder / f"{number:06}{SUFFIX}"


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob(f"*{SUFFIX}") if path.stem.isdecimal())


def write_tensors(path: Path, tensors: dict[str, Array], facts: Mapping[str, Any]) -> None:
    """Write a file atomically, straight from the arrays. The library's writer would copy them twice."""
    facts = with_checksum({"format": FORMAT, **facts, "crc32": _checksum(tensors, FORMAT)})
    header: dict[str, Any] = {"__metadata__": {"fedort": json.dumps(facts)}}
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0  # so that each is aligned
    for name in names:
        array, start = tensors[name], end
        end += array.nbytes
        dtype = "BOOL" if array.dtype == bool else f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].data)


def read_tensors(path: Path, what: str) -> tuple[dict[str, Array], dict[str, Any]]:
    """A file's arrays and metadata. Raises DamagedError if it is missing or fails its checksums."""
    with _opened(path, what) as (file, facts):
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(tensors, facts["format"]) != facts["crc32"]:
            raise ValueError("its checksum does not match")
        return tensors, facts


def read_facts(path: Path, what: str) -> dict[str, Any]:
    with _opened(path, what) as (_, facts):
        return facts


@contextmanager
def _opened(path: Path, what: str) -> Iterator[tuple[Any, dict[str, Any]]]:
    # The library reports any failure to open a file as its absence, so Python opens it first.
    with (
        reading(path, what),
        system.patiently(lambda: path.open("rb")),
        safetensors.safe_open(path, "numpy") as file,
    ):
        yield file, parse_versioned(path, file.metadata()["fedort"], FORMAT, what)


def _checksum(tensors: Mapping[str, Array], version: int) -> int:
    checksum = 0
    for name, array in sorted(tensors.items()):
        if version > 1:  # format 1 covered only the values
            checksum = zlib.crc32(json.dumps([name, array.dtype.str, array.shape]).encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
