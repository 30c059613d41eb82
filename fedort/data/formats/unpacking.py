"""Opens files that may be gzipped, and refuses decompression bombs."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from fedort.core.errors import InputError

# Tables and pictures shrink 2 to 20 times, and a bomb 1,000 times. Small files may shrink as they like.
FREE_BYTES = 256 * 2**20
MAX_RATIO = 200
_DEFLATE_RATIO = 1032  # the most that the format allows


def check_expansion(place: object, packed: int, unpacked: int) -> None:
    """Raise InputError if data unpacks to a size and a ratio that only a decompression bomb has."""
    if unpacked > max(FREE_BYTES, MAX_RATIO * packed):
        raise InputError(
            f"{place}: it unpacks to over {FREE_BYTES // 2**20} MiB and over {MAX_RATIO} times its size, "
            "like a decompression bomb. If it is real data, store it uncompressed"
        )


@contextmanager
def open_unpacked(path: Path) -> Iterator[BinaryIO]:
    """Open a file's content, gzipped or not. A failure to read it raises InputError."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            raise InputError(f"{path}: not a regular file; save the data to one first")
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                yield file
                return
            with gzip.open(file) as content:
                # The size that the file states can lie, and unpacking is far quicker than parsing.
                could_be_bomb = path.stat().st_size * _DEFLATE_RATIO > FREE_BYTES
                while could_be_bomb and content.read(2**20):
                    check_expansion(path, file.tell(), content.tell())
                content.seek(0)
                yield cast(BinaryIO, content)
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(f"{path}: the gzip file is damaged or cut short") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
