"""Learns the shapes of `client.server`'s values from a trial of the server rule."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from fedort.algorithms.tracing.errors import TraceError
from fedort.algorithms.tracing.variables import Layouts, VariableKey, VariableLayout, describe_layout
from fedort.core.errors import suggestion
from fedort.rounds.program import IS_SET

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rehearsal:
    """What a server rule did on made-up values."""

    state: Mapping[str, VariableLayout]  # as it left it
    failure: Exception | None = None


Rehearse = Callable[[tuple[tuple[str, tuple[int, ...]], ...]], Rehearsal]  # takes each sent name and shape


def learn_from_server(layouts: Layouts, rehearse: Rehearse, may_guess: bool) -> None:
    """Give each value that clients read the rule's layout. One that it has not set is guessed a vector."""
    for key in _read(layouts):
        state, layout = _tried(layouts, rehearse).state, layouts.of(key)
        found = state.get(key[1], None if may_guess and layout == () else ())
        if () not in (layout, found) and layout != found:  # a number on the server serves as any shape
            raise TraceError(
                f"the server rule's state[{key[1]!r}] is {describe_layout(found)}, and clients read it as "
                f"{describe_layout(layout)}"
            )
        layouts.widen(key, found)


def warn_of_unset_by_server(subject: str, layouts: Layouts, rehearse: Rehearse) -> None:
    for _, name in _read(layouts):
        if name in (tried := _tried(layouts, rehearse)).state:
            continue
        if tried.failure:
            cause = f"it failed with {type(tried.failure).__name__}: {tried.failure}"
        else:
            cause = suggestion(name, tried.state) if tried.state else "it set nothing"
        log.warning(
            "%s reads client.server[%r], which the server rule did not set when it was tried; %s",
            subject,
            name,
            cause,
        )


def _read(layouts: Layouts) -> list[VariableKey]:
    return [key for key in layouts.known if key[0] == "server" and not key[1].startswith(IS_SET)]


def _tried(layouts: Layouts, rehearse: Rehearse) -> Rehearsal:
    return rehearse(tuple((key[1], layouts.flat_shape(key)) for key in layouts.known if key[0] == "sent"))
