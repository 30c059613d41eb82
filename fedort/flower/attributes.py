"""Saves and restores a Flower strategy's attributes as arrays and JSON, never as a pickle."""

import functools
import inspect
import json
import logging
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp.strategy import Strategy

from fedort.flower.records import to_arrays, to_record
from fedort.rounds.messages import State

INDEX = "index"  # the JSON, in which arrays stand as their names

_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, ConfigRecord, MetricRecord)}
_STATELESS = (type, functools.partial, logging.Logger, PurePath)


def attributes(strategy: Strategy, prefix: str = "") -> Iterator[tuple[str, Strategy, str, Any]]:
    """Each attribute's dotted path, owner, name and value, with those of any strategy that is wrapped."""
    for name, value in list(vars(strategy).items()):
        if isinstance(value, Strategy):
            yield from attributes(value, f"{prefix}{name}.")
        elif not (inspect.isroutine(value) or inspect.ismodule(value) or isinstance(value, _STATELESS)):
            yield prefix + name, strategy, name, value


def save(strategy: Strategy) -> State:
    """The strategy's attributes as arrays, with an index that also lists those that cannot be saved."""
    state: State = {}
    index: dict[str, Any] = {"held": {}, "lost": []}
    for path, _, _, value in attributes(strategy):
        arrays: State = {}
        try:
            index["held"][path] = _encode(dict(value) if isinstance(value, dict) else value, path, arrays)
            state |= arrays
        except (TypeError, RecursionError):
            index["lost"].append(path)
    return state | {INDEX: np.frombuffer(json.dumps(index).encode(), np.uint8)}


def same(first: State, second: State) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[key], second[key]) for key in first)


def lost(state: State) -> list[str]:
    """The attributes that could not be saved."""
    return list(json.loads(state[INDEX].tobytes())["lost"])


def restore(strategy: Strategy, state: State) -> None:
    """Set the strategy's attributes to what `save` returned."""
    held, kept = json.loads(state[INDEX].tobytes())["held"], lost(state)
    for path, owner, name, _ in attributes(strategy):
        if path not in held and path not in kept:
            delattr(owner, name)
    for path, node in held.items():
        *owners, name = path.split(".")
        owner, value = functools.reduce(getattr, owners, strategy), _decode(node, state)
        if isinstance(present := vars(owner).get(name), dict) and isinstance(value, dict):
            present.clear()  # so that a defaultdict stays one
            present.update(value)
        else:
            setattr(owner, name, value)


def _encode(value: Any, path: str, arrays: State) -> Any:
    kind = type(value)

    def inner(item: Any) -> Any:
        return _encode(item, path, arrays)

    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        # As bytes, since an infinity among a run's state would count as divergence.
        arrays[name := f"{path}/{len(arrays)}"] = np.frombuffer(value.tobytes(), np.uint8)
        return ["array", name, value.dtype.str, value.shape if isinstance(value, np.ndarray) else None]
    if kind is ArrayRecord:
        return ["record", inner(to_arrays(value))]
    if kind is np.random.Generator:
        return ["generator", inner(value.bit_generator.state)]
    if kind in _SEQUENCES.values():
        return [kind.__name__, *map(inner, value)]
    if kind in _MAPPINGS.values():
        return [kind.__name__, *([inner(key), inner(item)] for key, item in value.items())]
    raise TypeError(kind)


def _decode(node: Any, arrays: State) -> Any:
    match node:
        case ["array", name, dtype, shape]:
            values = np.frombuffer(arrays[name], dtype)
            return values[0] if shape is None else values.reshape(shape).copy()
        case ["record", named]:
            return to_record(_decode(named, arrays))
        case ["generator", encoded]:
            state = _decode(encoded, arrays)
            kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
            source = kinds[state["bit_generator"]]()
            source.state = state
            return np.random.Generator(source)
        case [kind, *items] if kind in _SEQUENCES:
            return _SEQUENCES[kind](_decode(item, arrays) for item in items)
        case [kind, *pairs]:
            return _MAPPINGS[kind]({_decode(key, arrays): _decode(item, arrays) for key, item in pairs})
    return node
