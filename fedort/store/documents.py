"""The versioned JSON file that heads each folder."""

from pathlib import Path
from typing import TypeVar

import msgspec

from fedort.core.errors import InputError
from fedort.core.files import replacing

T = TypeVar("T")


class _Versioned(msgspec.Struct):
    format: int


def read_document(path: Path, kind: type[T], version: int, what: str) -> T:
    try:
        raw = path.read_bytes()
    except OSError as error:
        cause = f"not a fedort {what}: it has no {path.name}" if path.parent.is_dir() else error.strerror
        raise InputError(f"{path.parent}: {cause}") from None
    try:
        check_format(path, msgspec.json.decode(raw, type=_Versioned).format, version, what)
        return msgspec.json.decode(raw, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: the file is damaged: {error}") from None


def check_format(path: Path, found: int, version: int, what: str) -> None:
    if found != version:
        raise InputError(
            f"{path}: this {what} has format {found}, and this fedort reads {version}; upgrade fedort"
        )


def write_document(path: Path, document: msgspec.Struct) -> None:
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
