"""The gradients that a cohort has computed for one weight, from which each client's weight is a combination.

Coefficients have a row for each client. Column 0 is for the global weight, and column i for the ith gradient.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import Protocol

import numpy as np

from fedort.core.arrays import Array
from fedort.engine.lockstep.cohort_graph import LEFT, MULTIPLE, PRODUCT, RIGHT, SCALES
from fedort.engine.lockstep.factoring import InputLayer
from fedort.store.bundle import GRADIENT

Clients = slice | Array
Batch = Mapping[str, Array]


class History(Protocol):
    def feeds(self, coefficients: Array, clients: Clients, known: int, batch: Batch) -> dict[str, Array]:
        """The graph's inputs for these clients' weights, from `known` gradients. `batch` is one of theirs."""

    def record(self, results: Mapping[str, Array], clients: Clients, column: int) -> None:
        """Keep these clients' new gradient."""

    def squared_norms(self, coefficients: Array) -> Array: ...

    def total(self, coefficients: Array, out: Array) -> None:
        """Write the sum of the clients' combinations."""


class WholeHistory:
    """Holds each gradient whole, as suits a bias."""

    def __init__(self, name: str, weight: Array, clients: int, gradients: int) -> None:
        self._name, self._shape = name, weight.shape
        self._basis = np.zeros((clients, 1 + gradients, weight.size), np.float32)
        self._basis[:, 0] = weight.ravel()

    def feeds(self, coefficients: Array, clients: Clients, known: int, batch: Batch) -> dict[str, Array]:
        own = coefficients[clients, None, : 1 + known].astype(np.float32) @ self._basis[clients, : 1 + known]
        return {self._name: own.reshape(len(own), *self._shape)}

    def record(self, results: Mapping[str, Array], clients: Clients, column: int) -> None:
        self._basis[clients, column] = (gradient := results[GRADIENT + self._name]).reshape(len(gradient), -1)

    def squared_norms(self, coefficients: Array) -> Array:
        own = coefficients[:, None].astype(np.float32) @ self._basis
        return np.asarray(np.square(own).sum((1, 2), dtype=float))

    def total(self, coefficients: Array, out: Array) -> None:
        used = coefficients.any(1)
        own = coefficients[used, None].astype(np.float32) @ self._basis[used]
        out[...] = own.sum(0).reshape(self._shape)


class FactoredHistory:
    """Holds each gradient of a matrix as the rows of its two factors. A table's left rows are indices."""

    def __init__(
        self, name: str, weight: Array, clients: int, gradients: int, is_table: bool = False
    ) -> None:
        self._name, self._weight, self._gradients, self._is_table = name, weight, gradients, is_table
        # Row 0 stays empty, so that no product is ever over nothing.
        self._left = np.zeros(
            (clients, 1, 1 if is_table else len(weight)), np.int64 if is_table else np.float32
        )
        self._right = np.zeros((clients, 1, weight.shape[1]), np.float32)
        self._columns = np.zeros((clients, 1), np.intp)  # each row's gradient, or 0 if it is empty
        self._ends = [1]  # the rows that are taken after each gradient

    def feeds(self, coefficients: Array, clients: Clients, known: int, batch: Batch) -> dict[str, Array]:
        multiples, scales = self._for_step(coefficients, clients, known)
        parts = {"": self._weight, MULTIPLE: multiples, SCALES: scales}
        parts |= {LEFT: self._left[clients], RIGHT: self._right[clients]}
        return {kind + self._name: array for kind, array in parts.items()}

    def record(self, results: Mapping[str, Array], clients: Clients, column: int) -> None:
        left, right, start = results[LEFT + self._name], results[RIGHT + self._name], self._ends[column - 1]
        end, taken = start + left.shape[1], self._ends[-1]
        if end > self._columns.shape[1]:
            self._grow(start + left.shape[1] * (1 + self._gradients - column))
        if len(left) < len(self._left):  # the other clients may leave these rows empty
            self._left[:, taken:end] = self._right[:, taken:end] = 0
        self._ends[column:] = [max(end, taken)]
        rows = np.s_[clients, start:end]
        self._left[rows], self._right[rows], self._columns[rows] = left, right, column

    def squared_norms(self, coefficients: Array) -> Array:
        scales, multiples = self._scales(coefficients), coefficients[:, 0]
        used = np.flatnonzero(scales.any(0))
        left, right = self._left[:, used], self._right[:, used] * scales[:, used, None]
        overlaps = left == left.mT if self._is_table else left @ left.mT
        squares = (overlaps * (right @ right.mT)).sum((1, 2), dtype=float)
        if multiples.any():
            across = (self._weight[left[..., 0]] if self._is_table else left @ self._weight) * right
            squares += multiples * (2 * across.sum((1, 2), dtype=float))
            squares += multiples**2 * np.square(self._weight).sum(dtype=float)
        return np.asarray(np.maximum(squares, 0))

    def total(self, coefficients: Array, out: Array) -> None:
        scales = self._scales(coefficients).reshape(-1, 1)
        self._left[:, self._ends[-1] :] = self._right[:, self._ends[-1] :] = 0
        used = np.flatnonzero(scales) if np.count_nonzero(scales) < 0.8 * scales.size else slice(None)
        left, right = (factor.reshape(len(scales), -1)[used] for factor in (self._left, self._right))
        if self._is_table:
            out[...] = 0
            np.add.at(out, left[:, 0].astype(np.intp), right * scales[used])
        elif left.size < right.size:
            np.matmul((left * scales[used]).T, right, out=out)
        else:
            np.matmul(left.T, right * scales[used], out=out)
        if multiple := coefficients[:, 0].sum():
            out += np.float32(multiple) * self._weight

    def _for_step(self, coefficients: Array, clients: Clients, known: int) -> tuple[Array, Array]:
        """These clients' multiples of the global matrix, and the scales of their rows."""
        own = coefficients[clients].astype(np.float32)
        scales = own[np.arange(len(own))[:, None], self._columns[clients, : self._ends[known]]]
        return own[:, :1, None].copy(), scales[:, None]

    def _scales(self, coefficients: Array) -> Array:
        return np.where(self._columns, np.take_along_axis(coefficients, self._columns, 1), 0).astype(
            np.float32
        )

    def _grow(self, rows: int) -> None:
        """Make room for this many rows. The factors' new rows hold anything until a gradient reaches them."""

        def longer(array: Array, make: Callable[..., Array] = np.empty) -> Array:
            grown = make((len(array), rows, *array.shape[2:]), array.dtype)
            grown[:, : array.shape[1]] = array
            return grown

        self._left, self._right, self._columns = (
            longer(self._left),
            longer(self._right),
            longer(self._columns, np.zeros),
        )


class InputHistory(FactoredHistory):
    """The history of a layer whose rows are the data. Their products are made beforehand, in one pass."""

    def __init__(
        self, name: str, weight: Array, layer: InputLayer, batches: Sequence[Sequence[Array]]
    ) -> None:
        """`batches` has each client's rows for each gradient."""
        super().__init__(name, weight, len(batches), max(map(len, batches)))
        self._layer, size = layer, max(len(own[0]) for own in batches)
        self._ends = list(range(1, 2 + size * self._gradients, size))
        self._grow(self._ends[-1])
        self._other: Array
        rows, self._other = (self._left, self._right) if layer.is_left else (self._right, self._left)
        for own, into in zip(batches, rows, strict=True):
            for (start, end), batch in zip_longest(pairwise(self._ends), own, fillvalue=into[:0]):
                into[start : start + len(batch)] = batch.reshape(-1, into.shape[1])
                if len(batch) < size:
                    into[start + len(batch) : end] = 0
        self._other[...] = 0
        self._overlaps = [rows[:, start:end] @ rows[:, :start].mT for start, end in pairwise(self._ends)]
        shared = rows.reshape(-1, rows.shape[2]) @ (weight if layer.is_left else weight.T)
        self._shared = shared.reshape(self._other.shape)

    def feeds(self, coefficients: Array, clients: Clients, known: int, batch: Batch) -> dict[str, Array]:
        (multiples, scales), start = self._for_step(coefficients, clients, known), self._ends[known]
        count = len(batch[self._layer.source])
        product = (self._overlaps[known][clients, :count] * scales) @ self._other[clients, :start]
        shared = self._shared[clients, start : start + count]
        product += shared if (multiples == 1).all() else shared * multiples
        return {PRODUCT + self._name: product}

    def record(self, results: Mapping[str, Array], clients: Clients, column: int) -> None:
        other, start = results[(RIGHT if self._layer.is_left else LEFT) + self._name], self._ends[column - 1]
        rows = np.s_[clients, start : start + other.shape[1]]
        self._other[rows], self._columns[rows] = other, column
