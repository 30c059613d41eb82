"""Matches the arrays that Flower carries, which may be PyTorch's, to the ONNX model's initializers."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import onnx_ir as ir

from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing, shape_text, suggestion
from fedort.flower.origins import Origin, find_origins, whole
from fedort.flower.records import Arrays
from fedort.preparation.loading import load_model
from fedort.rounds.personal import ParameterSplit
from fedort.store.bundle import TEMPLATE, Bundle, Copy
from fedort.store.export import trained_model

# An array's name, to its initializer's with or without ".T". A glob to None leaves arrays alone.
Names = Mapping[str, str | None]

_COUNTER = "num_batches_tracked"
_DRIFT = 1e-3  # averaging equal values changes them by rounding, and a server optimizer magnifies that


class Match:
    """Reads the model from the given arrays, and writes it back in their names, order and layouts."""

    def __init__(self, given: Arrays, links: dict[str, list[Origin]], frozen: Arrays) -> None:
        self._given, self._links = given, links
        self.frozen = frozen  # the model's constants that are among the arrays

    def read(self, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        changed = [
            _label(self._links[name][0])
            for name, value in self.frozen.items()
            if not np.allclose(self._gather(name, value.shape), value, _DRIFT, _DRIFT / 10)
        ]
        if changed:
            raise InputError(
                f"{listing(changed)}: the ONNX model does not train this, and holds other values than the "
                "arrays do. Start from the exported values and freeze it on every client, or train it on all"
            )
        return {name: self._gather(name, shape) for name, shape in shapes.items()}

    def write(self, values: Arrays, steps: int = 0) -> Arrays:
        """The given arrays, with these values. The counters of BatchNorms among them advance by `steps`."""
        written: Arrays = {}
        for name, value in values.items():
            for piece in (piece for origin in self._links[name] for piece in origin):
                array = written.setdefault(piece.name, np.empty(piece.shape, np.float32))
                array[piece.theirs] = value[piece.ours].T if piece.transposed else value[piece.ours]
        for name, count in self._given.items():
            if name.endswith(_COUNTER) and name.replace(_COUNTER, "running_mean") in written:
                written[name] = np.asarray(np.rint(count) + steps, np.int64)  # averaging makes floats of them
        return self._given | written

    def _gather(self, name: str, shape: tuple[int, ...]) -> Array:
        value = np.empty(shape, np.float32)
        for piece in self._links[name][0]:
            part = self._given[piece.name][piece.theirs]
            value[piece.ours] = part.T if piece.transposed else part
        return value


class Matcher:
    """Finds the Match between a set of named arrays and one bundle's model."""

    def __init__(self, bundle: Bundle, split: ParameterSplit, names: Names | None) -> None:
        self._bundle = bundle
        self._shapes = {p.name: p.shape for p in split.whole.parameters}
        self._personal = split.personal_names
        self._names = dict(names or {})

    def match(self, given: Arrays) -> Match:
        """Pair the arrays with the model. Every shared parameter and array must be accounted for."""
        shapes = {name: array.shape for name, array in given.items()}
        if not self._names and shapes == {n: s for n, s in self._shapes.items() if n not in self._personal}:
            return Match(given, {name: [whole(name, shape)] for name, shape in shapes.items()}, {})

        wanted = self._shapes | {name: value.shape for name, value in self._constants.items()}
        links = self._declared(shapes, wanted)
        ignored = [glob for glob, target in self._names.items() if target is None]
        free = {
            name: shape
            for name, shape in shapes.items()
            if name not in self._names and not any(fnmatchcase(name, glob) for glob in ignored)
        }
        for name in sorted(wanted, key=lambda name: name not in shapes):  # equal names have the first claim
            fitting = (o for o in self._origins_of(name, wanted[name]) if _fits(o, free))
            if name not in links and (origin := next(fitting, None)):
                links[name] = [origin]
                for piece in origin:
                    free.pop(piece.name, None)
        missing = {n: s for n, s in self._shapes.items() if n not in links and n not in self._personal}
        spare = {
            name: given[name]
            for name in free
            if not _is_integer_buffer(name, given) and not _link_twin(name, given, links)
        }
        if missing or spare:
            raise InputError(_mismatch(missing, spare))
        return Match(given, links, {name: value for name, value in self._constants.items() if name in links})

    def _origins_of(self, name: str, shape: tuple[int, ...]) -> Iterable[Origin]:
        yield whole(name, shape)
        if len(shape) == 2:
            yield whole(name, shape, transposed=True)
        yield from self._renamed.get(name, ())

    def _declared(
        self, shapes: Mapping[str, tuple[int, ...]], wanted: Mapping[str, tuple[int, ...]]
    ) -> dict[str, list[Origin]]:
        links: dict[str, list[Origin]] = {}
        for theirs, target in self._names.items():
            if target is None:
                continue
            ours = target if target in wanted else target.removesuffix(".T")
            if theirs not in shapes:
                raise InputError(f"names: there is no array {theirs}; {suggestion(theirs, shapes)}")
            if ours not in wanted:
                raise InputError(f"names: the model has no initializer {ours}; {suggestion(ours, wanted)}")
            if not _fits(origin := whole(theirs, wanted[ours], transposed=ours != target), shapes):
                raise InputError(
                    f"names: {theirs} is {shape_text(shapes[theirs])}, "
                    f"but {target} is {shape_text(origin[0].shape)}"
                )
            links.setdefault(ours, []).append(origin)
        return links

    @cached_property
    def _graph(self) -> ir.Graph:
        if (bundle := self._bundle).index.narrowed:
            return ir.from_proto(trained_model(bundle, bundle.initial_weights()).whole()).graph
        return load_model(bundle.folder / TEMPLATE)[0].graph

    @cached_property
    def _renamed(self) -> dict[str, list[Origin]]:
        return find_origins(self._graph)

    @cached_property
    def _constants(self) -> Arrays:
        tied = {recipe.initializer for recipe in self._bundle.index.recipes if isinstance(recipe, Copy)}
        return {
            name: value.const_value.numpy()
            for name, value in self._graph.initializers.items()
            if value.const_value is not None and value.const_value.dtype.is_floating_point()
            if name not in self._shapes and name not in tied
        }


def _fits(origin: Origin, shapes: Mapping[str, tuple[int, ...]]) -> bool:
    return all(shapes.get(piece.name) == piece.shape for piece in origin)


def _label(origin: Origin) -> str:
    return " and ".join(dict.fromkeys(piece.name for piece in origin))


def _is_integer_buffer(name: str, given: Arrays) -> bool:
    """Whether an array is an integer buffer, perhaps one that Flower's averaging has made float64.

    Flower's FedAdam widens the weights too, so then the values decide.
    """
    array = given[name]
    if name.endswith(_COUNTER) or array.dtype.kind in "biu":
        return True
    stands_out = any(other.dtype == np.float32 for other in given.values())
    return array.dtype == np.float64 and (stands_out or np.allclose(array, np.rint(array), 0, 1e-6))


def _link_twin(name: str, given: Arrays, links: dict[str, list[Origin]]) -> bool:
    """Link an array to an equal one that is matched, since a state_dict lists a tied weight twice.

    Constant arrays are left out, because they may be equal by chance.
    """
    array = given[name]
    if not array.size or array.min() == array.max():
        return False
    for origins in links.values():
        piece = origins[0][0]
        if len(origins[0]) == 1 and np.array_equal(given[piece.name], array):
            origins.append((replace(piece, name=name),))
            return True
    return False


def _mismatch(missing: Mapping[str, tuple[int, ...]], spare: Arrays) -> str:
    def listed(shapes: Mapping[str, tuple[int, ...]]) -> str:
        return listing((f"{name} {shape_text(shape)}" for name, shape in shapes.items()), 20)

    sentences = ["Flower's arrays do not match the ONNX model"]
    if missing:
        sentences.append(f"No array was found for {listed(missing)}")
    if spare:
        sentences.append(
            f"The model has no place for {listed({name: array.shape for name, array in spare.items()})}"
        )
    if any(name.endswith("running_mean") for name in spare):
        sentences.append("If the exporter folded BatchNorm away, export the model in training mode")
    elif any(array.size > 1 and array.min() == array.max() for array in spare.values()):
        sentences.append(
            "If the exporter merged an untrained model's equal weights, export with optimize=False"
        )
    sentences.append(
        'Pair them with names={"array": "initializer" or "initializer.T"}, or pair an array with None'
    )
    return ". ".join(sentences) + " to leave it untrained"
