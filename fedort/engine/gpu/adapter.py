"""What a driver tells of a GPU."""

from typing import NamedTuple


class Adapter(NamedTuple):
    """A GPU, or a program that imitates one on the CPU."""

    name: str
    memory: int = 0  # in bytes, where the driver tells
    is_software: bool = False
    unfit: str = ""  # why it may not be used, with the way out


class Absent(Exception):
    """There is no adapter to try. The message says why, with the way out."""
