"""Groups runs that differ only in their seed, and names each group by the settings that set it apart."""

import json
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from fedort.reporting.figures import Group
from fedort.reporting.text import setting_text
from fedort.reporting.trials import Trial, below_common_folder

_WITHOUT_EFFECT = ("seed", "keep_rounds", "keep_best")


def gather(trials: Sequence[Trial]) -> dict[str, Group]:
    """Group runs, and return the groups by name."""
    alike: dict[tuple[str, int], list[Trial]] = {}
    for trial in trials:
        settings, repeat = json.dumps(_settings(trial), sort_keys=True), 0
        while any(t.seed == trial.seed for t in alike.get((settings, repeat), [])):
            repeat += 1  # a repeated seed is not an independent sample, so it starts another group
        alike.setdefault((settings, repeat), []).append(trial)
    groups = [Group(sorted(members, key=lambda t: t.seed)) for members in alike.values()]
    if all(len(group.trials) == 1 and not group.trials[0].in_sweep for group in groups):
        return {group.trials[0].name: group for group in groups}  # their folders' names are the user's choice

    keys = _distinguishing_keys(groups)
    groups.sort(key=lambda group: [_rank(group.trials[0].settings.get(key)) for key in keys])
    names = _names(groups, keys)
    return {
        name if name and names.count(name) == 1 else _place(group, groups): group
        for name, group in zip(names, groups, strict=True)
    }


def settings_of(groups: Sequence[Group]) -> dict[str, list[Any]]:
    """Each key's value in each group."""
    tables = [_settings(group.trials[0]) for group in groups]
    return {key: [table.get(key) for table in tables] for table in tables for key in table}


def names_by(groups: Sequence[Group], prefix: str) -> list[str]:
    """Name each group by the settings that set it apart, among the keys that start with `prefix`."""
    return _names(groups, _distinguishing_keys(groups, prefix))


def differ(values: list[Any]) -> bool:
    return any(value != values[0] for value in values)


def _settings(trial: Trial) -> dict[str, Any]:
    return {k: v for k, v in trial.settings.items() if v is not None and k not in _WITHOUT_EFFECT}


def _distinguishing_keys(groups: Sequence[Group], prefix: str = "") -> list[str]:
    """Choose a few keys that tell the groups apart. Names come first, since they imply their defaults."""
    settings = settings_of(groups)
    keys: list[str] = []
    marks: list[tuple[str, ...]] = [() for _ in groups]
    for key in sorted(settings, key=lambda key: (not _is_choice(key), key in ("rounds", "eval_every"))):
        finer = [(*mark, json.dumps(value)) for mark, value in zip(marks, settings[key], strict=True)]
        if key.startswith(prefix) and len(set(finer)) > len(set(marks)):
            keys.append(key)
            marks = finer
    return keys


def _is_choice(key: str) -> bool:
    """Whether a key's value, such as "fedprox", is clear without the key's name."""
    return key.rpartition(".")[2] in ("name", "kind", "optimizer")


def _names(groups: Sequence[Group], keys: list[str]) -> list[str]:
    settings, endings = settings_of(groups), [key.rpartition(".")[2] for key in keys]
    parts: list[list[str]] = [[] for _ in groups]
    for key, ending in zip(keys, endings, strict=True):
        clear = endings.count(ending) == 1 and ending not in ("clients", "path", "train", "test")
        prefix = "" if _is_choice(key) else f"{ending if clear else key}="
        for words, value in zip(parts, _short_paths(settings[key]), strict=True):
            words += [] if value is None else [prefix + setting_text(value)]
    return [", ".join(words) or ("default" if keys else "") for words in parts]


def _short_paths(values: list[Any]) -> list[Any]:
    # A run may come from any system, and Windows' paths take both separators.
    paths = {v: PureWindowsPath(v) for v in values if isinstance(v, str) and PureWindowsPath(v).root}
    short = dict(zip(paths, below_common_folder(list(paths.values())), strict=True))
    return [short.get(v, v) if isinstance(v, str) else v for v in values]


def _place(group: Group, groups: Sequence[Group]) -> str:
    """Name a group by its folder, where its settings do not set it apart."""
    first = group.trials[0]
    if len(groups) == 1 and first.in_sweep:
        return first.run.folder.resolve().parent.name
    return first.name + (f" and {len(group.trials) - 1} more" if len(group.trials) > 1 else "")


def _rank(value: Any) -> tuple[int, float, str]:
    if isinstance(value, int | float):
        return 1, value, ""
    return (0, 0, "") if value is None else (2, 0, setting_text(value))
