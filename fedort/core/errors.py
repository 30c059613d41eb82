"""The errors that reach users. Each message names the file, the place and the cause."""

import difflib
from collections.abc import Iterable

from fedort.core.text import escaped

LOWER_RATE = "Try a new run with a lower local.lr, or with scaled data"  # the usual cure for divergence


class FedortError(Exception):
    """The base class of fedort's errors. Control characters in the message are escaped."""

    def __str__(self) -> str:
        return "\n".join(self.lines)

    @property
    def lines(self) -> list[str]:
        return [escaped(super().__str__())]  # it may quote a file, a model or a peer


class InputError(FedortError, ValueError):
    """A model, data file, setting or folder cannot be used as given."""


class SeveralErrors(InputError):
    """Several faults of one input. Each argument is a line of the message."""

    @property
    def lines(self) -> list[str]:
        return [escaped(line) for line in self.args]


class ArgumentError(InputError, TypeError):
    """A function of the public API was given an argument of the wrong type."""

    value: object


class DivergedError(InputError):
    """Training produced NaN or infinity. `cause` says where that began, if it is known."""

    def __init__(self, message: str = "", cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause


def diverged(round_number: int, where: str, cause: str = "") -> DivergedError:
    """The error that ends a run whose training has reached NaN or infinity."""
    kept = f"Round {round_number - 1} is kept" if round_number > 1 else "No round was completed"
    return DivergedError(
        f"training diverged in round {round_number}: NaN or infinity {where}. {kept}. {cause or LOWER_RATE}",
        cause,
    )


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    words = [str(name) for name in names]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more if words else "none"


def suggestion(word: str, options: Iterable[str]) -> str:
    """The end of a message about a mistyped name: the nearest option, or else all of them."""
    choices = list(options)
    completions = [choice for choice in choices if len(word) > 2 and choice.startswith(word.lower())]
    nearest = difflib.get_close_matches(word.lower(), completions, n=1) or difflib.get_close_matches(
        word.lower(), choices, n=1
    )
    return f"did you mean {nearest[0]}?" if nearest else f"the choices are {listing(choices, 16)}"


def shape_text(shape: Iterable[object]) -> str:
    """A shape for a message, such as "(any, 28, 28)"."""
    return "(" + ", ".join("any" if size is None else str(size) for size in shape) + ")"
