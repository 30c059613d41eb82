"""Reads the JSON of the LEAF benchmarks, which holds each user's examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fedort.core.errors import InputError
from fedort.data.formats.arrays import ArrayExamples


def is_leaf(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("user_data"), dict)


def from_leaf(documents: Sequence[Any], source: str) -> ArrayExamples:
    """The examples of all the users, with the arrays x, y and user."""
    x, y, users = list[Any](), list[Any](), list[str]()
    for document in documents:
        if not is_leaf(document):
            raise InputError(f"{source}: one of its files is not in LEAF's form, with user_data")
        for user, own in document["user_data"].items():
            lists = [own.get(key) if isinstance(own, dict) else None for key in "xy"]
            if not all(isinstance(part, list) for part in lists) or len(own["x"]) != len(own["y"]):
                raise InputError(f"{source}: user {user} needs the lists x and y, of one length")
            x += own["x"]
            y += own["y"]
            users += [user] * len(own["y"])
    try:
        arrays = {"x": np.array(x), "y": np.array(y), "user": np.array(users)}
    except ValueError:
        raise InputError(f"{source}: its examples must all have one shape") from None
    if arrays["x"].dtype.kind not in "biuf":
        raise InputError(f"{source}: its x holds text, and the model needs numbers; encode the text first")
    examples = ArrayExamples(arrays, source, "LEAF's JSON", grey=arrays["x"].dtype.kind == "f")
    examples.owner = "user"
    return examples
