"""Reads an experiment file with tomllib, and explains the usual mistakes in typing one."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from fedort.core.encodings import detect_encoding
from fedort.core.errors import InputError

MAX_FILE_BYTES = 2**20
BACKSLASH = "a backslash in double quotes starts an escape, so write paths with /"
_ADVICE = {
    r"^\s*```": "remove the code fence",
    r'=.*"[^"]*\\': BACKSLASH,
    r"=\s*-?\d+,\d": "write numbers with a decimal point and without commas",
    r"=\s*(-?\.\d|-?\d+\.\s*$)": "write a digit on each side of the point, as in 0.5",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true and false in lower case",
    r"=\s*(?!true|false)\[?\s*[^\W\d]": "put text in double quotes",
    r"^\s*[\w.]+\s*:": "write key = value",
}


def read_toml(path: Path) -> dict[str, Any]:
    """The tables of a TOML file, which Windows editors may have saved in other encodings than UTF-8."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path}: an experiment file is TOML text of at most 1 MiB")
        # A comment in an unknown code page should not make the file unreadable.
        text = re.sub(r"\r\n?", "\n", content.decode(detect_encoding(content), errors="replace"))
        return tomllib.loads(text)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: not valid TOML: this is binary data, not text") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path}: not valid TOML: {error}{_advice(text, str(error))}") from None


def _advice(text: str, error: str) -> str:
    """A hint about the line where the parser stopped, or nothing."""
    if not (at := re.search(r"line (\d+), column (\d+)", error)):
        return ""
    line = text.split("\n")[int(at[1]) - 1]
    character = line[int(at[2]) - 1 :][:1]  # it may only look like a space or a quote
    if not character.isascii() and (name := unicodedata.name(character, "")):
        return f"; the character there is a {name.lower()}"
    return next((f"; {advice}" for pattern, advice in _ADVICE.items() if re.search(pattern, line)), "")
