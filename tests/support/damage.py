"""Ways to harm a stored file, and to edit one without harm."""

import json
from contextlib import contextmanager

from fedort.store.checksums import verified
from fedort.store.documents import write_document


def flip(path, random):
    """Flip one bit. In a file of arrays, half of the flips hit its header, however short that is."""
    raw = bytearray(path.read_bytes())
    in_header = path.suffix == ".safetensors" and random.random() < 0.5
    if reach := 8 + int.from_bytes(raw[:8], "little") if in_header else len(raw):
        raw[random.randrange(reach)] ^= 1 << random.randrange(8)
    path.write_bytes(raw)


def truncate(path, random):
    raw = path.read_bytes()
    path.write_bytes(raw[: random.randrange(len(raw) or 1)])


def delete(path, random):
    path.unlink()


HARMS = flip, truncate, delete


@contextmanager
def editing(path):
    """Yields a document as a dict, and then stores it with a valid checksum."""
    content = verified(json.loads(path.read_bytes()), required=True)
    yield content
    write_document(path, content)
