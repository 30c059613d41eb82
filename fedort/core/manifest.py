"""The layout of a model's flat float32 vector."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Literal, Self

import msgspec
import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, shape_text

# A weight is trained by its gradient. A statistic (BatchNorm's mean or variance) is measured from the data.
Role = Literal["weight", "statistic"]


class Parameter(msgspec.Struct, frozen=True, omit_defaults=True):
    """One tensor of a model, and its offset in the flat vector."""

    name: str
    shape: tuple[int, ...]
    offset: int
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.role} {self.name} of shape {shape_text(self.shape)}"


# Defaults are omitted, so that a later field leaves the digests of today's manifests as they are.
class Manifest(msgspec.Struct, frozen=True, omit_defaults=True, dict=True):
    """A model's parameters, in the flat vector's order. Weights come first, so each role is one slice."""

    parameters: tuple[Parameter, ...]

    @classmethod
    def pack(cls, entries: Iterable[tuple[str, tuple[int, ...], Role]]) -> Self:
        """Lay out (name, shape, role) entries one after another."""
        parameters, offset = [], 0
        for name, shape, role in sorted(entries, key=lambda entry: entry[2] != "weight"):
            parameters.append(Parameter(name, shape, offset, role))
            offset += parameters[-1].size
        return cls(tuple(parameters))

    @cached_property
    def size(self) -> int:
        return sum(parameter.size for parameter in self.parameters)

    @cached_property
    def trainable(self) -> tuple[Parameter, ...]:
        return tuple(parameter for parameter in self.parameters if parameter.role == "weight")

    @cached_property
    def trainable_size(self) -> int:
        return sum(parameter.size for parameter in self.trainable)

    def of_weights(self) -> "Manifest":
        """The layout of the trained weights alone."""
        return Manifest(self.trainable)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()

    def split(self, vector: Array) -> dict[str, Array]:
        """A view of each parameter within a flat vector."""
        self.check_vector(vector)
        return {p.name: vector[p.offset : p.offset + p.size].reshape(p.shape) for p in self.parameters}

    def join(self, arrays: Mapping[str, Array]) -> Weights:
        """The flat vector that holds these parameters."""
        parts = [np.ravel(arrays[p.name]) for p in self.parameters]
        return np.concatenate(parts or [np.empty(0)], dtype=np.float32)

    def check_vector(self, vector: Array) -> None:
        if vector.shape != (self.size,):
            raise InputError(
                f"the model is a flat vector of {self.size} values, not of shape {shape_text(vector.shape)}"
            )

    def check_same(self, theirs: "Manifest") -> None:
        """Raise InputError if `theirs` is the manifest of another model."""
        for at, (own, other) in enumerate(itertools.zip_longest(self.parameters, theirs.parameters)):
            if own != other:
                raise InputError(
                    f"the manifests differ at parameter {at}: expected {own or 'nothing'}, "
                    f"got {other or 'nothing'}"
                )
