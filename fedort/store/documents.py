"""JSON files with a format number and a checksum, such as the one that heads each folder."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedort.core.errors import InputError
from fedort.core.files import replacing
from fedort.core.system import system
from fedort.store.checksums import FIRST_FORMAT, DamagedError, parse_object, reading, verified, with_checksum

T = TypeVar("T")


def read_document(path: Path, kind: type[T], version: int, what: str) -> T:
    """Read a document of any format up to `version`."""
    try:
        raw = system.patiently(path.read_bytes)
    except OSError as error:
        cause = f"not a fedort {what}: it has no {path.name}" if path.parent.is_dir() else error.strerror
        raise InputError(f"{path.parent}: {cause}") from None
    with reading(path, "file"):
        parse_versioned(path, raw, version, what)
        return msgspec.json.decode(raw, type=kind)


def parse_versioned(path: Path, text: str | bytes, version: int, what: str) -> dict[str, Any]:
    """A JSON object, after checking its format number and its checksum."""
    content = parse_object(text)
    if (found := content["format"]) not in range(1, version + 1):
        raise DamagedError(
            f"{path}: this {what} has format {found}, and this fedort reads up to {version}; "
            "upgrade fedort, or restore the file if it is damaged"
        )
    return verified(content, required=found >= FIRST_FORMAT)


def write_document(path: Path, document: msgspec.Struct | dict[str, Any]) -> None:
    """Write a document atomically, with its checksum."""
    content = with_checksum(parse_object(msgspec.json.encode(document)))
    with replacing(path) as file:
        file.write(msgspec.json.format(msgspec.json.encode(content)) + b"\n")
