"""Names that Windows forbids. They are avoided on every system, so that folders can move between them."""

import re
from urllib.parse import unquote

_DEVICE = re.compile(r"(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³]) *(\.|$)", re.IGNORECASE)


def is_device(name: str) -> bool:
    """Whether Windows takes a file of this name for a device, as it does NUL and con.csv."""
    return bool(_DEVICE.match(name))


def as_file_name(name: str) -> str:
    """The name, with its first letter percent-encoded if it is a device's."""
    return f"%{ord(name[0]):02X}{name[1:]}" if is_device(name) else name


def from_file_name(name: str) -> str:
    """Undo `as_file_name`."""
    plain = unquote(name[:3]) + name[3:]
    return plain if as_file_name(plain) == name else name
