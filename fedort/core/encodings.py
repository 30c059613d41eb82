"""Detects the encoding of a text file that a user saved."""

# A short file in any other code page cannot be told from Windows-1252, so the user names it in `encoding`.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def detect_encoding(content: bytes) -> str:
    """The codec for a whole file's content. Raises UnicodeError if that is binary data."""
    # Not charset-normalizer, which takes some short files in UTF-8 or Windows-1252 for UTF-16.
    import chardet

    content = content.removesuffix(b"\x1a")  # DOS's end-of-file mark is not part of the text
    # No argument spares the 0.1 s that chardet takes to load its models, since it always names the language.
    # All of it is examined, since a table's only accent may be in its last row.
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise UnicodeError("binary data")
    return found["encoding"]
