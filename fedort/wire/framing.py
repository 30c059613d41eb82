"""Serializes and parses a chunk's `data` field without the five copies that protobuf would make.

The bytes are ordinary protobuf, so the other end may use its generated code.
"""

from contextlib import suppress
from typing import TypeVar

from fedort.wire import federation_pb2 as pb

M = TypeVar("M", pb.Chunk, pb.UploadChunk)
Data = bytes | memoryview

_VARINT, _SIZED = 0, 2  # protobuf's wire types


def frame(message: M, data: Data) -> bytes:
    """The message, serialized as if it held the data."""
    size, length = len(data), bytearray([_tag(type(message))])
    while size > 0x7F:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return b"".join([message.SerializeToString(), length, bytes([size]), data])


def unframe(kind: type[M], content: bytes) -> tuple[M, Data]:
    """Parse a message, and return it with a view of its data. Raises DecodeError if it is malformed."""
    with suppress(IndexError):
        at = 0
        while content[at] < 0x80 and content[at] & 7 in (_VARINT, _SIZED):
            number, end = _varint(content, at + 1)
            if content[at] == _tag(kind) and end + number == len(content):
                return kind.FromString(content[:at]), memoryview(content)[end:]
            at = end + number * (content[at] & 7 == _SIZED)
    message = kind.FromString(content)  # the data is absent, or is not the last field
    return message, message.data


def _tag(kind: type[M]) -> int:
    return kind.DATA_FIELD_NUMBER << 3 | _SIZED


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """The value of the varint at an offset, and the offset after it."""
    value = 0
    for count in range(10):
        value |= (content[at + count] & 0x7F) << 7 * count
        if content[at + count] < 0x80:
            return value, at + count + 1
    raise IndexError
