"""Detects the encoding of a text file that a user saved."""

# The codecs that are recognised, and their usual names. A short file in any other code page cannot be told
# from Windows-1252 with confidence, so the user names that in the `encoding` key.
ENCODINGS = {
    "ascii": "UTF-8",
    "utf-8": "UTF-8",
    "utf-8-sig": "UTF-8",
    "utf-16": "UTF-16",
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "utf-32": "UTF-32",
    "cp1252": "Windows-1252",
}


def detect_encoding(content: bytes) -> str:
    """The codec for a whole file's content. Raises UnicodeError if that is binary data."""
    # Not charset-normalizer, which takes some short files in UTF-8 or Windows-1252 for UTF-16.
    import chardet

    content = content.removesuffix(b"\x1a")  # DOS's end-of-file mark is not part of the text
    # All of it is examined, since a table's only accent may be in its last row.
    whole = len(content) + 1
    found = chardet.detect(content, max_bytes=whole, include_encodings=ENCODINGS, compat_names=False)
    if found["encoding"] is None:
        raise UnicodeError("binary data")
    return found["encoding"]
