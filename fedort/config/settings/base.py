"""The base classes and bounded number types of the experiment's tables."""

from typing import Annotated, Any, ClassVar, Self

import msgspec
from msgspec import Meta

from fedort.core.errors import suggestion

Count = Annotated[int, Meta(ge=1, le=2**40)]
Whole = Annotated[int, Meta(ge=0, le=2**40)]
Number = Annotated[float, Meta(ge=-3e38, le=3e38)]  # the bounds keep NaN and infinity out
Amount = Annotated[float, Meta(ge=0, le=3e38)]
Positive = Annotated[float, Meta(gt=0, le=3e38)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Proportion = Annotated[float, Meta(ge=0, le=1)]
Pixels = Annotated[int, Meta(ge=1, le=2**14)]
Names = tuple[str, ...]

REQUIRED = object()


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of an experiment. A ValueError from `__post_init__` is reported with the table's name."""

    @classmethod
    def bare_key(cls, value: object) -> str:
        """The key that is meant when a single value is given in place of this table."""
        return cls.__struct_fields__[0]


class Choice(Section, frozen=True, kw_only=True):
    """A table whose first key chooses a kind. Each kind has its own keys, which stay None until resolved."""

    KINDS: ClassVar[dict[str, dict[str, Any]]]  # each kind's keys, with their defaults

    def __post_init__(self) -> None:
        kind = self._kind
        if (own := self.keys_of(kind)) is None:
            raise ValueError(f"unknown {self.__struct_fields__[0]} {kind!r}; {suggestion(kind, self.KINDS)}")
        for key in self.__struct_fields__[1:]:
            if getattr(self, key) is None and own.get(key) is REQUIRED:
                raise ValueError(f"{kind} needs {key}")
            if getattr(self, key) is not None and (owners := self.other_owners(kind, key)):
                raise ValueError(f"{key} belongs to {' or '.join(owners)}, not to {kind}")

    @classmethod
    def keys_of(cls, kind: str) -> dict[str, Any] | None:
        """A kind's keys with their defaults, or None if there is no such kind."""
        return cls.KINDS.get(kind)

    @classmethod
    def other_owners(cls, kind: str, key: str) -> list[str]:
        """The kinds that have this key, unless the given kind has it too."""
        owners = [name for name, keys in cls.KINDS.items() if key in keys]
        return [] if key in (cls.keys_of(kind) or ()) else owners

    def resolved(self) -> Self:
        """A copy with the chosen kind's defaults filled in."""
        defaults = self.keys_of(self._kind) or {}
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return msgspec.structs.replace(self, **unset)

    @property
    def _kind(self) -> str:
        return str(getattr(self, self.__struct_fields__[0]))
