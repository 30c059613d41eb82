"""A file of named arrays and a few facts, under one checksum."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors

from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.files import replacing
from fedort.store.documents import check_format

SUFFIX = ".safetensors"
FORMAT = 1


def numbered(folder: Path, number: int) -> Path:
    return folder / f"{number:06}{SUFFIX}"


def numbers_in(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob(f"*{SUFFIX}") if path.stem.isdecimal())


def write_tensors(path: Path, tensors: dict[str, Array], facts: Mapping[str, Any]) -> None:
    """Straight from the arrays to the file. The library's writer would first copy them, twice."""
    facts = {"format": FORMAT, **facts, "crc32": _checksum(tensors)}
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
    try:
        with safetensors.safe_open(path, "numpy") as file:
            facts = json.loads(file.metadata()["fedort"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if facts["format"] == FORMAT and _checksum(tensors) != facts["crc32"]:
            raise ValueError("its checksum does not match")
    except (safetensors.SafetensorError, OSError, KeyError, ValueError) as error:
        raise InputError(f"{path}: the {what} is damaged: {error}") from None
    check_format(path, facts["format"], FORMAT, what)
    return tensors, facts


def _checksum(tensors: Mapping[str, Array]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].data, checksum)
    return checksum
