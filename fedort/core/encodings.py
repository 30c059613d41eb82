"""Detects the encoding of a text file that a user saved."""

import re

# A short file in any other code page cannot be told from Windows-1252, so the user names it in `encoding`.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Western words have accents among plain letters. A word with no plain letter is in another script.
_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")
_FOREIGN_WORD = re.compile(rb"(?<![A-Za-z\x80-\xff])([\x80-\xff])(?!\1)[\x80-\xff]+")
_EXAMINED = 2**16  # bytes, from the first that is not ASCII


def detect_encoding(content: bytes) -> str:
    """The codec for a whole file's content. Raises UnicodeError if that is binary data."""
    # Not charset-normalizer, which takes some short files in UTF-8 or Windows-1252 for UTF-16.
    import chardet

    content = content.removesuffix(b"\x1a")  # DOS's end-of-file mark is not part of the text
    # No argument spares the 0.1 s that chardet takes to load its models, since it always names the language.
    # All of it is examined, since a table's only accent may be in its last row.
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise UnicodeError("binary data")
    return found


def is_garbled(content: bytes, encoding: str) -> bool:
    """Whether text that passes for Windows-1252 is in the code page of another script, such as GBK."""
    if encoding.lower().startswith("utf") or not (first := _BEYOND_ASCII.search(content)):
        return False
    part = content[max(0, first.start() - 1) : first.start() + _EXAMINED]
    return 2 * sum(len(word[0]) for word in _FOREIGN_WORD.finditer(part)) > len(_BEYOND_ASCII.findall(part))
