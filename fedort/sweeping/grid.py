"""Expands a grid and its seeds into experiments."""

import copy
import hashlib
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedort.config.experiment import Experiment, PathLike
from fedort.config.validation import flatten, plain
from fedort.core.errors import ArgumentError, InputError
from fedort.reporting.text import setting_text

MOST_RUNS = 10_000
_LONGEST_NAME = 100
_MAY_CHANGE = ("rounds", "eval_every", "keep_rounds", "keep_best")  # when a run is resumed


@dataclass(frozen=True)
class Point:
    """One value for each key of the grid, and the experiment with those for each seed."""

    values: dict[str, Any]
    experiments: list[Experiment]

    @property
    def name(self) -> str:
        """The name of the point's folder. It depends on no other point, so it stays as the grid grows."""
        pairs = sorted(self.values.items())
        name = ",".join(f"{key}={setting_text(value)}" for key, value in pairs) or "base"
        if len(name) <= _LONGEST_NAME and all(_spells_itself(value) for _, value in pairs):
            return name
        words = ",".join(f"{_slug(key)}={_slug(setting_text(value))}" for key, value in pairs)
        return f"{words[:_LONGEST_NAME]}~{_digest(self.values)[:10]}"

    def fingerprint(self, experiment: Experiment) -> str:
        """A digest that is equal for experiments that can share a run, whichever grids they came from."""
        ignored = [key for key in _MAY_CHANGE if key not in self.values]
        table = experiment.to_dict()
        table["strategy"] = plain(experiment.strategy.resolved())  # a default is the same when spelled out
        table["data"]["partition"] = plain(experiment.data.partition.resolved())
        settings = flatten(table)
        return _digest({k: v for k, v in settings.items() if k not in ignored and v is not None})


def expand(
    experiment: Experiment | PathLike,
    grid: Mapping[str, Iterable[Any]],
    seeds: Iterable[int] | None,
    overrides: Mapping[str, Any],
) -> list[Point]:
    """Every point of the grid. Raises for the first that is not a valid experiment."""
    axes = {key: _values(key, values) for key, values in grid.items()}
    seedings = [{}] if seeds is None else [{"seed": seed} for seed in _values("seeds", seeds)]
    if "seed" in axes:
        raise InputError("seed cannot be a key of the grid; give seeds, over which results are averaged")
    if both := [key for key in overrides if key in axes or key in seedings[0]]:
        raise InputError(f"{both[0]} is both set and swept; leave one of them out")
    if (runs := math.prod(map(len, axes.values())) * len(seedings)) > MOST_RUNS:
        raise InputError(f"the grid and seeds make {runs:,} runs, and a sweep takes at most {MOST_RUNS:,}")

    points: dict[str, Point] = {}
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        with blaming(values):
            point = Point(values, [_load(experiment, {**overrides, **values, **s}) for s in seedings])
        twin = points.setdefault(point.fingerprint(point.experiments[0]), point)
        if twin is not point:
            raise InputError(f"{describe(twin.values)} and {describe(values)} are the same experiment")
    return list(points.values())


@contextmanager
def blaming(values: Mapping[str, Any]) -> Iterator[None]:
    """Name the point in any refusal."""
    try:
        yield
    except ArgumentError:
        raise
    except InputError as error:
        raise InputError(f"with {describe(values)}: {error}" if values else str(error)) from None


def describe(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={setting_text(value)}" for key, value in values.items())


def _values(key: str, given: Iterable[Any]) -> list[Any]:
    if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
        raise InputError(f"{key}: expected a list of values, not {given!r}")
    values = json.loads(json.dumps(list(given), default=_builtin))
    if not values:
        raise InputError(f"{key}: expected at least one value")
    if repeated := [value for at, value in enumerate(values[:MOST_RUNS]) if value in values[:at]]:
        raise InputError(f"{key}: {setting_text(repeated[0])} is given twice")
    return list(values)


def _builtin(value: object) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise InputError(f"{value} is not a value that a setting can have; if it is text, put it in quotes")


def _load(experiment: Experiment | PathLike, overrides: dict[str, Any]) -> Experiment:
    # A whole table goes first, or it would undo the keys inside it. Those would alter it, hence the copy.
    ordered = copy.deepcopy(dict(sorted(overrides.items(), key=lambda pair: pair[0].count("."))))
    if isinstance(experiment, Experiment):
        return experiment.override(ordered)
    return Experiment.load(experiment, ordered)


def _spells_itself(value: Any) -> bool:
    """Whether its text is safe in a path and stands for no other value, even where case is ignored."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-z][a-z0-9_.-]*(?<!\.)", value)) and value not in (
            "true",
            "false",
            "null",
        )
    return not isinstance(value, list | dict)


def _slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.")[-60:]


def _digest(table: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(table, sort_keys=True).encode()).hexdigest()
