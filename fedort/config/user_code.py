"""Imports the user's Python that an experiment names as `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from fedort.core.errors import FedortError, InputError, suggestion

_REFERENCE = re.compile(r"(.+\.py|\w+(\.\w+)*):\w+")


def is_reference(text: str) -> bool:
    """Whether the text has the form `module:name` or `file.py:name`."""
    return bool(_REFERENCE.fullmatch(text))


def locate_reference(text: str, locate: Callable[[str], str]) -> str:
    """Give a reference its file's full path, if it names a file or a module that `locate` finds."""
    module, _, name = text.rpartition(":")
    file = locate(module if module.endswith(".py") else module.replace(".", "/") + ".py")
    return f"{file}:{name}" if module.endswith(".py") or Path(file).is_file() else text


def portable(text: str) -> str:
    """A reference without its folder, so that it compares equal after the folder has moved."""
    module, _, name = text.rpartition(":")
    return f"{Path(module).stem}:{name}" if module.endswith(".py") else text


def resolve(text: str, key: str) -> Any:
    """Import the object that a reference names. `key` is the experiment's key, for messages."""
    source, _, name = text.rpartition(":")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}: {source}: No such file or directory")
    with users_code(f"{key}: importing {source}"):
        module = (
            _run_file(Path(source), Path(source).read_bytes())
            if source.endswith(".py")
            else importlib.import_module(source)
        )
    if not hasattr(module, name):
        public = [own for own, thing in vars(module).items() if callable(thing) and not own.startswith("_")]
        raise InputError(f"{key}: {source} has no {name}; {suggestion(name, public)}")
    return getattr(module, name)


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Turn a failure in a user's Python into one message, with the line where it happened."""
    try:
        yield
    except (FedortError, MemoryError):
        raise
    except Exception as error:
        ours = (str(Path(__file__).parents[1]), "<frozen", str(Path(importlib.__file__).parent))
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
        place = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(f"{doing} failed{place}: {type(error).__name__}: {error}") from error


@cache
def _run_file(path: Path, content: bytes) -> ModuleType:
    """Execute a file as a module. The cache makes that happen once for each version of its content."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"  # two folders may use one name
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours
    exec(compile(content, path, "exec"), vars(module))
    return module
