"""Splits a model into shared parameters, which travel, and personal ones, which stay on each device."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from itertools import groupby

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
        # Neighbours of one kind are moved together, so the work does not grow with the number of tensors.
        runs = groupby(whole.parameters, lambda parameter: parameter.name in personal)
        self._runs = [(is_personal, sum(p.size for p in run)) for is_personal, run in runs]

    def apart(self, vector: Weights) -> tuple[Weights, Weights]:
        """The shared and the personal values. With nothing personal, the first is `vector` itself."""
        if not self.personal_names:
            return vector, vector[:0]
        self.whole.check_vector(vector)
        parts, at = ([vector[:0]], [vector[:0]]), 0
        for is_personal, size in self._runs:
            parts[is_personal].append(vector[at : (at := at + size)])
        return np.concatenate(parts[0], dtype=np.float32), np.concatenate(parts[1], dtype=np.float32)

    def together(self, shared: Array, personal: Array) -> Weights:
        """Join the shared and the personal values into the whole model's vector."""
        if not self.personal_names:
            return shared.astype(np.float32, copy=False)
        self.shared.check_vector(shared)
        self.personal.check_vector(personal)
        left, parts = [shared, personal], []
        for is_personal, size in self._runs:
            parts.append(left[is_personal][:size])
            left[is_personal] = left[is_personal][size:]
        return np.concatenate(parts, dtype=np.float32)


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
