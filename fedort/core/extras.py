"""Imports the optional libraries that the base install leaves out."""

import importlib
from typing import Any

from fedort.core.errors import InputError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f'{purpose} needs an extra: pip install "fedort[{extra}]"') from None
