"""The keys that say how a text table was saved."""

from typing import Literal

from fedort.config.settings.base import Section

Separator = Literal[",", ";", "|", "\t", "tab"]  # the word is easier to type in a shell
DecimalMark = Literal[".", ","]


class TextFormat(Section, frozen=True, kw_only=True):
    """A text table's encoding, separator and decimal mark. What is left unset is detected.

    They describe the files on one machine, so they are not in the schema, and are never sent to devices.
    """

    encoding: str | None = None
    separator: Separator | None = None
    decimal: DecimalMark | None = None

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise ValueError(
                f"unknown encoding {self.encoding!r}; give a name such as utf-8, cp1250, gbk or shift_jis"
            ) from None

    @property
    def delimiter(self) -> str | None:
        """The separator as a character."""
        return "\t" if self.separator == "tab" else self.separator


DETECTED = TextFormat()
