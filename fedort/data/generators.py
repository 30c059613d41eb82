"""Seeds the random generators that a user's dataset draws from, and puts them back afterwards."""

import gc
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fedort.core.randomness import derive

_DEPTH = 8  # enough for a transform within a Compose within a dataset within a Subset
_WIDTH = 100  # a longer list or dict holds examples, and is not searched
_lock = threading.RLock()  # the global generators are shared by every simulation in this process


@contextmanager
def seeded(dataset: object, seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and PyTorch, and those that the dataset holds.

    A simulation makes a client's dataset anew for each task. Left alone, a generator that it seeds itself
    would repeat its draws in every round, and any other would make the run unrepeatable.
    """
    shared: dict[str, Any] = {"python": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.Generator, np.random.RandomState)
    if torch := sys.modules.get("torch"):
        shared["torch"], kinds = torch.default_generator, (*kinds, torch.Generator)
    # A SystemRandom has no state to seed.
    own = [one for one in _within(dataset, kinds) if not isinstance(one, random.SystemRandom)]
    with _lock, ExitStack() as stack:
        for label, generator in (shared | {str(at): one for at, one in enumerate(own)}).items():
            stack.callback(_seed(generator, derive(seed, label)))
        yield


def _seed(generator: Any, seed: int) -> Callable[[], object]:
    """Seed a generator, and return the function that undoes it."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        state, bits.state = bits.state, type(bits)(seed).state
        return partial(setattr, bits, "state", state)
    if generator is random or isinstance(generator, random.Random):
        undo = partial(generator.setstate, generator.getstate())
        generator.seed(seed)
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        undo = partial(generator.set_state, generator.get_state(legacy=False))
        generator.seed(divmod(seed, 2**32))
    else:
        undo = partial(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
    return undo


def _within(root: object, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The objects of these kinds that can be reached from `root`, nearest first."""
    seen, level = {id(root): root}, [root]
    for _ in range(_DEPTH):
        level = [
            seen.setdefault(id(part), part)
            for thing in level
            for part in _parts(thing)
            if id(part) not in seen
        ]
        yield from (thing for thing in level if isinstance(thing, kinds))


def _parts(thing: Any) -> Iterable[Any]:
    """What an object holds, or what a function refers to."""
    match thing:
        case list() | tuple() | dict():
            return () if len(thing) > _WIDTH else list(thing.values() if isinstance(thing, dict) else thing)
        case FunctionType():
            named = map(thing.__globals__.get, thing.__code__.co_names)
            return *named, thing.__defaults__, *(thing.__closure__ or ())
        case CellType():
            return gc.get_referents(thing)  # its content, if it has any yet
        case MethodType() | BuiltinMethodType():
            return thing.__self__, getattr(thing, "__func__", None)
        case partial():
            return thing.func, thing.args, thing.keywords
        case ModuleType() | type() | str() | int() | float() | np.ndarray() | None:
            return ()
    methods = (getattr(type(thing), name, None) for name in ("__getitem__", "__call__"))
    return *getattr(thing, "__dict__", {}).values(), *methods
