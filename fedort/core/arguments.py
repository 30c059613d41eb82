"""Checks the arguments of the public API against their annotations.

A value that cannot work is refused before the call. One that is not of the annotated type but may do, such
as a float for an int or a look-alike of a class, is let through, and is blamed only if the call then fails.
"""

import functools
import inspect
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, cast, get_args, get_origin

from fedort.core.errors import ArgumentError

T = TypeVar("T", bound=Callable[..., Any])


class _Kind(NamedTuple):
    """How to recognise a built-in type by its methods, and what to call it in a message."""

    words: str
    methods: tuple[str, ...]  # a value with any of these is of the kind
    may_do: tuple[str, ...] = ()  # a value with any of these may work in its place


_SEQUENCE = _Kind("a list", ("__iter__", "__getitem__"))
_KINDS: dict[Any, _Kind] = {
    bool: _Kind("True or False", ("__class__",)),  # every value is true or false
    int: _Kind("a whole number", ("__index__",), may_do=("__float__",)),
    float: _Kind("a number", ("__float__", "__index__")),
    os.PathLike: _Kind("a path", ("__fspath__",)),
    Callable: _Kind("a function", ("__call__",)),
    Mapping: _Kind("a dict", ("keys", "items")),
    Iterable: _SEQUENCE,
    tuple: _SEQUENCE,
}


def checked(target: T) -> T:
    """Decorate a function, or a class for its constructor and public methods, to check each call."""
    if not isinstance(target, type):
        return cast(T, _checking(target))
    for name, member in list(vars(target).items()):
        if name == "__init__" or not name.startswith("_"):
            if isinstance(member, classmethod):
                setattr(target, name, classmethod(_checking(member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, _checking(member))
    return cast(T, target)


def check_options(function: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Refuse now the keyword arguments that `function` would refuse later."""
    for error in _refusals(function.__name__, _annotations(function), options, leniently=True):
        raise error


def refusal(place: str, name: str, annotation: Any, value: object) -> ArgumentError:
    """The error for an argument whose value does not fit its annotation."""
    got = "None" if value is None else f"{type(value).__name__} {reprlib.repr(value)}"
    error = ArgumentError(f"{place}: {name} takes {_words(annotation)}, not {got}")
    error.value = value
    return error


def _checking(function: Callable[..., Any]) -> Callable[..., Any]:
    place, annotations = function.__qualname__.removesuffix(".__init__"), _annotations(function)

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        given = dict(zip(annotations, arguments, strict=False)) | options
        for refused in _refusals(place, annotations, given, leniently=True):
            raise refused
        try:
            return function(*arguments, **options)
        except (TypeError, AttributeError) as error:
            for refused in _refusals(place, annotations, given, leniently=False):
                # An inner function may have refused the same value, under a name that the caller never used.
                if not isinstance(error, ArgumentError) or error.value is refused.value:
                    raise refused from error
            raise

    return call


def _annotations(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name: Any if p.annotation is p.empty else p.annotation for p in parameters}


def _refusals(
    place: str, annotations: Mapping[str, Any], given: Mapping[str, Any], leniently: bool
) -> Iterator[ArgumentError]:
    """Yield an error for each argument that is not of its type. With `leniently`, only if it cannot work."""
    for name, value in given.items():
        if name in annotations and not _fits(value, annotations[name], leniently):
            yield refusal(place, name, annotations[name], value)


def _fits(value: Any, annotation: Any, leniently: bool) -> bool:
    if get_origin(annotation) is Literal:  # the function has a better message for a mistyped word
        return isinstance(value, str)
    return any(_fits_option(value, option, leniently) for option in _options(annotation))


def _fits_option(value: Any, option: Any, leniently: bool) -> bool:
    origin, inner = get_origin(option) or option, get_args(option)
    if origin is NoneType:  # False, or an empty value, often stands for None
        return value is None or (
            leniently and isinstance(value, int | str | tuple | list | dict) and not value
        )
    if origin is Literal:
        return isinstance(value, str) and value in inner
    if origin is str:
        return isinstance(value, str)
    if kind := _KINDS.get(origin):
        item = _item_type(option)
        if origin is Mapping and leniently and isinstance(value, list | tuple):  # dict() takes pairs
            return all(isinstance(pair, tuple | list) for pair in value)
        if not any(hasattr(value, method) for method in kind.methods + kind.may_do * leniently):
            return False
        # Only a collection is looked into, since that would use up an iterator.
        return not (item and isinstance(value, Collection)) or all(_fits(x, item, leniently) for x in value)
    if origin is Any or not isinstance(origin, type) or leniently:
        return True
    if methods := _protocol_methods(origin):
        return all(hasattr(value, method) for method in methods)
    return isinstance(value, origin)


def _item_type(option: Any) -> Any:
    """The annotated type of a collection's items, or None if any will do."""
    inner = get_args(option) if get_origin(option) in (Mapping, Iterable, tuple) else ()
    return inner[0] if inner and inner[0] is not Any else None


def _options(annotation: Any) -> Iterator[Any]:
    """The members of a union, or else the type itself."""
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _options(member)
    elif get_origin(annotation) is Annotated:
        yield from _options(get_args(annotation)[0])
    else:
        yield annotation


def _protocol_methods(kind: type) -> list[str]:
    members = vars(kind).items() if getattr(kind, "_is_protocol", False) else ()
    return [name for name, member in members if getattr(member, "__module__", None) == kind.__module__]


def _words(annotation: Any) -> str:
    """An annotation in plain words, such as "a path or None"."""
    *others, last = dict.fromkeys(map(_option_words, _options(annotation)))
    return f"{', '.join(others)} or {last}" if others else last


def _option_words(option: Any) -> str:
    origin, inner = get_origin(option) or option, get_args(option)
    if origin is Literal:
        return " or ".join(map(repr, inner))
    if item := _item_type(option):
        return f"{_KINDS[origin].words} (each {'key' if origin is Mapping else 'item'} {_words(item)})"
    if kind := _KINDS.get(origin):
        return kind.words
    if methods := _protocol_methods(origin):
        return f"an object with {' and '.join(methods)}"
    name = origin.__name__
    return {str: "text", NoneType: "None"}.get(origin, f"{'an' if name[0] in 'AEIOU' else 'a'} {name}")
