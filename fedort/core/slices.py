"""Element-wise work on a long vector, shared among the cores. NumPy lets go of the interpreter meanwhile."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import pairwise
from typing import TypeVar

from fedort.core.processes import cores

T = TypeVar("T")

_LEAST = 2**21  # values that are worth a thread
_MOST_THREADS = 4  # which fill the memory's bandwidth


def in_slices(size: int, work: Callable[[slice], T]) -> list[T]:
    """The work's result for each of a few slices that cover the vector."""
    if (count := min(size // _LEAST, _MOST_THREADS)) < 2 or (count := min(count, cores())) < 2:
        return [work(slice(0, size))]
    parts = [slice(start, end) for start, end in pairwise(at * size // count for at in range(count + 1))]
    with ThreadPoolExecutor(count) as pool:  # with the caller's context, which holds NumPy's errstate
        futures = [pool.submit(copy_context().run, work, part) for part in parts]
    return [future.result() for future in futures]
