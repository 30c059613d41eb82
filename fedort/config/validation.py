"""Converts what users type into typed settings, or says which key is wrong and why."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import inspect

from fedort.config.settings.base import Section
from fedort.config.toml_files import BACKSLASH
from fedort.core.errors import InputError, suggestion

T = TypeVar("T")

_NUMERAL = re.compile(r"-?\d+(\.\d+)?([eE][-+]?\d+)?")
_PLAIN_WORDS = {
    " | null": "",
    "`int`": "a whole number",
    "`float`": "a number",
    "`str`": "text",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "a table",
    "Expected": "expected",
}


def convert(table: Mapping[str, Any], kind: type[T], place: str = "") -> T:
    """Validate a table, and return it as `kind`. `place` is its dotted name in the experiment, if any."""
    info = inspect.type_info(kind)
    tidied = _tidy(table, info, place, known=list(_keys(info, place)))
    try:
        return msgspec.convert(tidied, kind)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at `$")
        where = (place + where.rstrip("`")).lstrip(".")
        for term, words in _PLAIN_WORDS.items():
            cause = cause.replace(term, words)
        raise InputError(f"{where}: {cause}" if where else cause) from None


def _keys(info: inspect.Type, place: str) -> Iterator[str]:
    if isinstance(info, inspect.StructType):
        for field in info.fields:
            yield (key := f"{place}.{field.name}".lstrip("."))
            yield from _keys(field.type, key)


def _tidy(value: Any, info: inspect.Type, place: str, known: list[str]) -> Any:
    """Expand shorthands, and catch the mistakes for which a hint can be given."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str) and re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"{place}: {value!r} holds a character that is not text")
    if isinstance(value, str) and re.search("[\b\t\n\f\r]", value) and not place.endswith("separator"):
        # The usual cause is a Windows path: "data\train.npz" holds a tab.
        raise InputError(f"{place}: {value!r} holds a control character; {BACKSLASH}")
    match info:
        case inspect.UnionType(types=(required, inspect.NoneType())) if value is not None:
            return None if value == "" else _tidy(value, required, place, known)  # TOML has no null
        case inspect.UnionType(types=(inspect.VarTupleType() as listed, inspect.DictType() as named, *_)):
            chosen = named if isinstance(value, Mapping) else listed
            return None if value is None or value == "" else _tidy(value, chosen, place, known)
        case inspect.UnionType(types=(inspect.VarTupleType() as listed, inspect.FloatType(), *_)):
            is_number = isinstance(value, int | float | None)
            return value if is_number else None if value == "" else _tidy(value, listed, place, known)
        case inspect.UnionType(types=(_, _, *_, inspect.NoneType())) if value == "":
            return None
        case inspect.UnionType(types=(inspect.IntType() as one, inspect.VarTupleType(), *_)) if (
            value is not None
        ):
            if isinstance(value, list | tuple):
                return [_tidy(bound, one, place, known) for bound in value]
            return None if value == "" else _tidy(value, one, place, known)
        case inspect.DictType(value_type=inspect.StructType() as entry) if isinstance(value, Mapping):
            return {key: _tidy(table, entry, f"{place}.{key}", known) for key, table in value.items()}
        case inspect.DictType(value_type=entry) if isinstance(value, Mapping) and entry != inspect.AnyType():
            # TOML reads a name with dots in it as tables within tables.
            return {key: _tidy(v, entry, f"{place}.{key}", known) for key, v in flatten(value).items()}
        case inspect.VarTupleType(item_type=item):
            if value is True and isinstance(item, inspect.StrType):
                return ["*"]
            entries = value if isinstance(value, list | tuple) else [value]
            return [_tidy(entry, item, place, known) for entry in entries]
        case inspect.DictType() if isinstance(value, Mapping):  # free keys, which the run must record
            try:
                return msgspec.json.decode(msgspec.json.encode(value))
            except (TypeError, ValueError) as error:
                raise InputError(f"{place}: only numbers, text, lists and tables will do: {error}") from None
        case inspect.StructType():
            return _tidy_table(value, info, place, known)
        case inspect.LiteralType(values=options) if isinstance(value, str) and value not in options:
            if (meant := value.lower().replace("\\t", "\t")) in options:  # a shell leaves \t as it is typed
                return meant
            choices = [word if word[0].isalnum() else repr(word) for word in map(str, options)]
            raise InputError(f"{place}: unknown value {value!r}; {suggestion(value, choices)}")
        case inspect.UnionType(types=(inspect.LiteralType() as words, *_)) if isinstance(value, str):
            return _tidy(value, words, place, known)
        case inspect.IntType() | inspect.FloatType() if isinstance(value, str) and _NUMERAL.fullmatch(value):
            raise InputError(f"{place}: expected a number, got the text {value!r}; write it without quotes")
        case inspect.IntType() if isinstance(value, float) and value.is_integer():
            return int(value)
    return value


def _tidy_table(value: Any, info: inspect.StructType, place: str, known: list[str]) -> dict[str, Any]:
    fields = {field.name: field for field in info.fields}
    if not isinstance(value, Mapping):
        value = {info.cls.bare_key(value) if issubclass(info.cls, Section) else info.fields[0].name: value}
    dotted = f"{place}." if place else ""
    for key in value:
        if key not in fields:
            elsewhere = [name for name in known if name.rpartition(".")[2] == key]
            hint = f"did you mean {' or '.join(elsewhere)}?" if elsewhere else suggestion(str(key), fields)
            raise InputError(f"unknown key {dotted}{key}; {hint}")
    for field in info.fields:
        if field.required and field.name not in value:
            raise InputError(f"{dotted}{field.name} is required")
    return {key: _tidy(entry, fields[key].type, dotted + key, known) for key, entry in value.items()}


def flatten(table: Mapping[str, Any], place: str = "") -> dict[str, Any]:
    """Flatten nested tables into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        flat |= flatten(value, f"{place}{key}.") if isinstance(value, dict) else {f"{place}{key}": value}
    return flat


def plain(settings: msgspec.Struct) -> dict[str, Any]:
    """Convert settings to nested dicts and lists, with defaults filled in."""

    def expand(value: Any) -> Any:
        if isinstance(value, msgspec.Struct):
            return plain(value)
        if isinstance(value, dict):
            return {key: expand(entry) for key, entry in value.items()}
        return [expand(entry) for entry in value] if isinstance(value, tuple) else value

    return {key: expand(value) for key, value in msgspec.structs.asdict(settings).items()}
