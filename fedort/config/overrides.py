"""Changing an experiment's tables by dotted key, as `--set` does."""

import copy
from collections.abc import Mapping
from typing import Any

from fedort.config.settings import Clip, Compression, LrSchedule, Partition, StrategySettings
from fedort.config.settings.base import Choice
from fedort.core.errors import InputError

# Mutually exclusive keys. Setting one removes the other, which an override could not otherwise do.
_EXCLUDES = {"local.epochs": "steps", "local.steps": "epochs", "model.path": "name", "model.name": "path"}
_CHOICES: dict[str, type[Choice]] = {
    "strategy": StrategySettings,
    "data.partition": Partition,
    "local.schedule": LrSchedule,
    "privacy.clip": Clip,
    "compression.upload": Compression,
}


def overridden(table: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of an experiment's tables with the overrides applied."""
    result = copy.deepcopy(dict(table))
    for dotted, value in overrides.items():
        *sections, key = dotted.split(".")
        inner = result
        for depth, section in enumerate(sections, start=1):
            choice = _CHOICES.get(".".join(sections[:depth]))
            if inner.get(section) is None:
                inner[section] = {}
            elif choice and not isinstance(inner[section], dict):
                inner[section] = {choice.bare_key(inner[section]): inner[section]}
            inner = inner[section]
            if not isinstance(inner, dict):
                raise InputError(f"cannot set {dotted}: {section} is not a table, so set it whole")
        inner[key] = copy.deepcopy(value)
        for displaced in _displaced(sections, key, value):
            if ".".join([*sections, displaced]) not in overrides:
                inner.pop(displaced, None)
    return result


def _displaced(sections: list[str], key: str, value: Any) -> list[str]:
    """The keys to remove because this override contradicts them, such as `epochs` when `steps` is set."""
    choice = _CHOICES.get(".".join(sections))
    if choice and key == choice.__struct_fields__[0] and isinstance(value, str):
        return [other for other in choice.__struct_fields__ if choice.other_owners(value, other)]
    excluded = _EXCLUDES.get(".".join([*sections, key]))
    return [excluded] if excluded and value is not None else []
