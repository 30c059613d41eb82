"""The keys that say how a table was saved."""

from typing import Literal, Self

from msgspec.structs import asdict, replace

from fedort.config.settings.base import Count, Names, Section

Separator = Literal[",", ";", "|", "\t", " ", "tab", "space"]  # the words are easier to type in a shell
DecimalMark = Literal[".", ","]


class TextFormat(Section, frozen=True, kw_only=True, omit_defaults=True):
    """How a text table or a workbook was saved. What is left unset is detected.

    These keys are not in the schema, since a device may replace them with its own.
    """

    encoding: str | None = None
    separator: Separator | None = None
    decimal: DecimalMark | None = None
    sheet: str | Count | None = None
    header: bool | Count | None = None  # whether there is one, or its row
    columns: Names | None = None
    plain_text: bool | None = None  # whether a .txt or .md file is prose, and not a table

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(
                f"unknown encoding {self.encoding!r}; give a name such as utf-8, cp1250, gbk or shift_jis"
            ) from None
        if self.columns == ():
            raise ValueError("columns is an empty list; leave it out instead")

    def over(self, other: Self) -> Self:
        """These keys, and the other's where these are unset."""
        return replace(other, **{key: value for key, value in asdict(self).items() if value is not None})

    @property
    def delimiter(self) -> str | None:
        """The separator as a character."""
        return {"tab": "\t", "space": " "}.get(self.separator or "", self.separator)


DETECTED = TextFormat()
