"""The Experiment class: all the settings that decide a run's result."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import replace

from fedort.config import validation
from fedort.config.overrides import overridden
from fedort.config.settings import (
    BUILTIN_DATA,
    LOSS_KINDS,
    Change,
    CompressionSettings,
    Count,
    DataSettings,
    EvaluationSettings,
    FleetSettings,
    LocalSettings,
    Loss,
    ModelSettings,
    Names,
    PrivacySettings,
    RoundSettings,
    Section,
    ServerSettings,
    Stopping,
    StrategySettings,
)
from fedort.config.toml_files import read_toml
from fedort.config.user_code import is_reference, locate_reference
from fedort.core.arguments import checked
from fedort.core.errors import InputError, suggestion

PathLike = str | os.PathLike[str]
PASSED = "<passed in Python>"  # in place of the path of a model or data that a program has in memory


@checked
class Experiment(Section, frozen=True, kw_only=True):
    """The settings of an experiment file, validated, with absolute paths.

    Make one with `load` or `from_dict`. Overrides have dotted keys: `{"local.lr": 0.1}`.
    """

    rounds: Count
    model: ModelSettings
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    eval_every: Count = 1
    keep_rounds: Count | None = None
    keep_best: bool = False
    callbacks: Names = ()
    data: DataSettings = DataSettings()
    round: RoundSettings = RoundSettings()
    local: LocalSettings = LocalSettings()
    strategy: StrategySettings = StrategySettings()
    privacy: PrivacySettings = PrivacySettings()
    compression: CompressionSettings = CompressionSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    stopping: Stopping = Stopping()
    fleet: FleetSettings = FleetSettings()
    server: ServerSettings = ServerSettings()
    changes: tuple[Change, ...] = ()

    def __post_init__(self) -> None:
        sizes = {
            "round.min_clients": self.round.min_clients,
            "round.clients": self.round.clients,
            "data.clients": self.data.clients,
        }
        for (key, size), (limit_key, limit) in pairwise((k, size) for k, size in sizes.items() if size):
            if size > limit:
                raise ValueError(f"{key} is {size}, but {limit_key} is only {limit}")
        if self.evaluation.only and (self.rounds != 1 or self.evaluation.initial):
            raise ValueError("evaluation.only has one round: set rounds = 1, and unset evaluation.initial")
        for callback in self.callbacks:
            if not is_reference(callback):
                raise ValueError(f"callbacks: write module:function or file.py:function, not {callback!r}")

    @classmethod
    def load(cls, path: PathLike, overrides: Mapping[str, Any] | None = None) -> Self:
        """Read an experiment file. Its paths are relative to its folder."""
        table = read_toml(Path(path))
        try:
            return cls._parse(table, overrides or {}, Path(path).parent)
        except InputError as error:
            raise InputError(f"{os.fspath(path)}: {error}") from None

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> Self:
        """Make an experiment from nested dicts, as in a file. Paths are relative to the current folder."""
        return cls._parse(table, {}, Path())

    def override(self, overrides: Mapping[str, Any]) -> Self:
        """A copy with some keys changed."""
        return self._parse(self.to_dict(), overrides, Path())

    def to_dict(self) -> dict[str, Any]:
        """All the settings as nested dicts. A key whose default depends on other keys is None."""
        return validation.plain(self)

    @classmethod
    def _parse(cls, table: Mapping[str, Any], overrides: Mapping[str, Any], folder: Path) -> Self:
        parsed = validation.convert(overridden(table, overrides), cls)

        def locate(text: str) -> str:
            if text == PASSED:
                return text
            beside_file, here = folder / _expand_home(text), Path(text)
            typed_in_a_shell = any(text == str(value) for value in overrides.values())
            found = here if typed_in_a_shell and here.exists() and not beside_file.exists() else beside_file
            return str(found.absolute())

        def code(text: str) -> str:
            return locate_reference(text, locate) if is_reference(text) else text

        metrics = parsed.evaluation.metrics
        return replace(
            parsed,
            evaluation=replace(parsed.evaluation, metrics=metrics and tuple(map(code, metrics))),
            callbacks=tuple(map(code, parsed.callbacks)),
            model=locate_model(parsed.model, locate, code),
            data=_locate_data(parsed.data, locate),
            strategy=replace(parsed.strategy, name=code(parsed.strategy.name)),
            fleet=replace(parsed.fleet, trace=parsed.fleet.trace and locate(parsed.fleet.trace)),
        )


ExperimentLike = Experiment | PathLike | Mapping[str, Any]


def as_experiment(source: ExperimentLike, overrides: Mapping[str, Any] | None = None) -> Experiment:
    """The experiment itself, or the one that nested dicts or the file at that path describe."""
    if isinstance(source, Experiment):
        return source.override(overrides) if overrides else source
    if isinstance(source, Mapping):
        return Experiment.from_dict(overridden(source, overrides or {}))
    return Experiment.load(source, overrides)


def locate_model(
    model: ModelSettings, locate: Callable[[str], str], code: Callable[[str], str] = str
) -> ModelSettings:
    """The same settings, with each file's path passed through `locate`, and each function through `code`."""

    def located(term: Loss) -> Loss:
        if is_reference(term.kind):
            term = replace(term, kind=Loss().kind, function=term.kind)
        if term.is_graph and not term.kind.lower().endswith(".onnx"):
            hint = suggestion(term.kind, [*LOSS_KINDS, "a loss graph's .onnx file", "file.py:function"])
            raise InputError(f"model.loss: unknown kind {term.kind!r}; {hint}")
        kind = locate(term.kind) if term.is_graph else term.kind
        return replace(term, kind=kind, function=term.function and code(term.function))

    return replace(
        model,
        path=model.path and locate(model.path),
        masks=model.masks and locate(model.masks),
        loss=model.loss and tuple(map(located, model.loss)),
    )


def _expand_home(text: str) -> Path:
    """Expand ~ and ~user. Where there is no such user, the tilde is just part of a name."""
    path = Path(text)
    with suppress(RuntimeError):
        first = Path(*path.parts[:1])
        if first.name == "~" or first.expanduser().is_dir():  # Windows makes up a home for any name
            return path.expanduser()
    return path


def _locate_data(data: DataSettings, locate: Callable[[str], str]) -> DataSettings:
    def source(text: str | None) -> str | None:
        if text is None or text in BUILTIN_DATA:
            return text
        return locate_reference(text, locate) if is_reference(text) else locate(text)

    test = data.test or (data.train if data.train in BUILTIN_DATA else None)
    return replace(
        data,
        train=source(data.train),
        test=source(test),
        site_test=data.site_test and locate(data.site_test),
        root=data.root and locate(data.root),
        tokenizer=data.tokenizer and locate(data.tokenizer),
    )
