"""Arrays whose rows are fetched on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedort.core.arrays import Array


@dataclass(frozen=True)
class Lazy:
    """An array that is read on demand. `fetch` takes row numbers, and returns those rows."""

    length: int
    fetch: Callable[[Array], Array]

    def __len__(self) -> int:
        return self.length

    def then(self, change: Callable[[Array], Array]) -> "Lazy":
        """A lazy array that applies `change` to whatever is fetched."""
        return Lazy(self.length, lambda rows: change(self.fetch(rows)))


def to_numpy(values: Any) -> Array:
    """Convert any array, tensor or list to a NumPy array in memory."""
    if isinstance(values, Lazy):
        return values.fetch(np.arange(len(values)))
    if hasattr(values, "detach"):  # PyTorch converts neither a gradient nor another device's memory
        values = values.detach().cpu()
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values  # which NumPy lacks
    return np.asarray(values)
