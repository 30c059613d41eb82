"""Splits a model into shared parameters, which travel, and personal ones, which stay on each device."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

import numpy as np

from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, suggestion
from fedort.core.manifest import Manifest
from fedort.rounds.program import OWN_STATISTICS, OWN_WEIGHTS


class ParameterSplit:
    """Splits a model's flat vector into a shared and a personal one, each with its own manifest."""

    def __init__(self, whole: Manifest, personal: Collection[str] = ()) -> None:
        def part(kept: bool) -> Manifest:
            return Manifest.pack(
                (p.name, p.shape, p.role) for p in whole.parameters if (p.name in personal) == kept
            )

        self.whole, self.shared, self.personal = whole, part(False), part(True)
        self.personal_names = tuple(p.name for p in self.personal.parameters)
        self.trainable = slice(self.shared.trainable_size)  # within the shared vector
        self.statistics = slice(self.shared.trainable_size, None)

    def apart(self, vector: Weights) -> tuple[Weights, Weights]:
        """The shared and the personal values. With nothing personal, the first is `vector` itself."""
        if not self.personal_names:
            return vector, vector[:0]
        arrays = self.whole.split(vector)
        return self.shared.join(arrays), self.personal.join(arrays)

    def together(self, shared: Array, personal: Array) -> Weights:
        """Join the shared and the personal values into the whole model's vector."""
        if not self.personal_names:
            return shared.astype(np.float32, copy=False)
        return self.whole.join(self.shared.split(shared) | self.personal.split(personal))


def with_own_weights(weights: Weights, state: Mapping[str, Array]) -> Weights:
    """The model that a client evaluates and exports: with its algorithm's `own_weights`, once it has them."""
    if (own := state.get(OWN_WEIGHTS)) is None:
        return weights
    return np.concatenate([own, state.get(OWN_STATISTICS, weights[len(own) :])])


def personal_names(manifest: Manifest, globs: Iterable[str]) -> set[str]:
    """The parameters that the globs of `strategy.personal` match. Each glob must match one."""
    names, chosen = [parameter.name for parameter in manifest.parameters], set()
    for glob in globs:
        if not (found := {name for name in names if name == glob or fnmatchcase(name, glob)}):
            raise InputError(f"strategy.personal: {glob} matches no parameter; {suggestion(glob, names)}")
        chosen |= found
    return chosen
