"""The checksum in each stored JSON object: a document, a line of metrics, or a file's metadata."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError

from fedort.core.errors import InputError

KEY = "fedort/crc32"
FIRST_FORMAT = 2  # the first in which a file must have a checksum


class DamagedError(InputError):
    """A stored file is missing, or is not as it was written. One that merely cannot be opened is neither."""


def with_checksum(content: Mapping[str, Any]) -> dict[str, Any]:
    """The content with its checksum added."""
    return {**content, KEY: _checksum(content)}


def verified(content: dict[str, Any], required: bool) -> dict[str, Any]:
    """The content without its checksum. Raises ValueError if they do not match."""
    rest = {key: value for key, value in content.items() if key != KEY}
    if (required or KEY in content) and content.get(KEY) != _checksum(rest):
        raise ValueError("its checksum does not match")
    return rest


def parse_object(text: str | bytes) -> dict[str, Any]:
    return msgspec.convert(json.loads(text), dict[str, Any])


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn any failure to find or to decode a file into a DamagedError that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise DamagedError(f"{path}: the {what} is missing") from None
    except (ValueError, KeyError, TypeError, msgspec.DecodeError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DamagedError(f"{path}: the {what} is damaged: {cause}") from None


def _checksum(content: Mapping[str, Any]) -> int:
    """A CRC-32 of the values rather than the bytes, so that a file may be reformatted."""
    return zlib.crc32(json.dumps(content).encode())
