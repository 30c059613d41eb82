"""`fedort steer`: an operator's request, and how the server turns it into changes of the run's course."""

import logging
import time
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace

from fedort.config.settings import Change
from fedort.config.settings.changes import COHORT_KEYS
from fedort.config.validation import convert
from fedort.coordinator.effects import Effect
from fedort.coordinator.events import Steered
from fedort.core.errors import InputError, listing
from fedort.core.files import is_locked
from fedort.rounds.messages import Checkpoint
from fedort.run.course import describe_change
from fedort.run.writer import Writer
from fedort.server.secure import would_expose_on_repeating
from fedort.store.journal import LOCK
from fedort.store.requests import Request, Requests
from fedort.store.run import Steering, read_checkpoint, read_header

log = logging.getLogger(__name__)

_STEERABLE = ("local.lr", *(f"round.{key}" for key in COHORT_KEYS))


def make_request(
    settings: Mapping[str, Any], back_to: int | None, skip_round: bool, write_off: int | None
) -> Request:
    """A request from what an operator has typed. `settings` has an experiment's dotted keys."""
    for key in settings.keys() - _STEERABLE:
        raise InputError(f"{key} cannot be changed during a run; only {listing(_STEERABLE)} can")
    if (detours := skip_round + (back_to is not None) + (write_off is not None)) > 1:
        raise InputError("give only one of --back-to, --skip-round and --write-off")
    if not (settings or detours):
        raise InputError("there is nothing to change; give --set, --back-to, --skip-round or --write-off")
    short = {key.partition(".")[2]: value for key, value in settings.items()}
    if short:
        short = to_builtins(convert({"round": 1} | short, Change))
        del short["round"]
    return Request(settings=short, back_to=back_to, skip_round=skip_round, write_off=write_off)


def send_request(folder: Path, request: Request, patience: float) -> list[str]:
    """Post a request, and return the changes that it made: none if no server has answered in time."""
    if read_header(folder).driver != "server":
        raise InputError(
            f"{folder}: a simulation is not steered; add changes to its experiment, and resume it"
        )
    requests, deadline = Requests(folder), time.monotonic() + patience
    key, is_served = requests.post(request), is_locked(folder / LOCK)
    while (waiting := requests.read(key)) is not None:
        if waiting.refusal is not None:
            requests.remove(key)
            raise InputError(f"{folder}: {waiting.refusal}")
        if not is_served or time.monotonic() > deadline:
            return []
        time.sleep(0.05)
    made = (entry.changes for entry in read_header(folder).steered if entry.id == key)
    return [describe_change(change) for changes in made for change in changes] or ["no round to write off"]


def steer(writer: Writer, key: str, request: Request) -> list[Effect]:
    """Record a request's changes and tell the coordinator, or else write why they are refused."""
    requests, header = Requests(writer.journal.folder), writer.journal.header
    changes: tuple[Change, ...] = ()
    try:
        if header and all(entry.id != key for entry in header.steered):  # a crash may have left the request
            writer.steer(Steering(key, time.time(), changes := _changes(writer, request)))
    except InputError as error:
        log.warning("an operator's change is refused: %s", error)
        requests.write(key, replace(request, refusal=str(error)))
        return []
    requests.remove(key)
    for change in changes:
        log.info("steered: %s", describe_change(change))
    is_now = any(change.round == writer.journal.committed + 1 for change in changes)
    return writer.coordinator.handle(Steered(time.monotonic())) if is_now else []


def _changes(writer: Writer, request: Request) -> tuple[Change, ...]:
    """A new cohort holds at once, since the round may be waiting for it. A new rate waits for its end."""
    journal, course, cohort = writer.journal, writer.plan.course, dict(request.settings)
    current, last = journal.committed + 1, writer.coordinator.checkpoint
    free = next(n for n in count(current) if n > writer.rounds or not course.is_detour(n))
    tables: list[dict[str, float]] = []
    if (lr := cohort.pop("lr", None)) is not None:
        tables.append({"round": current + writer.may_have_trained, "lr": lr})
    if request.back_to is not None:
        base = _rollback_base(writer, request.back_to)
        tables.append({"round": free, "back_to": base.round})
        if would_expose_on_repeating(writer.plan):
            tables.append({"round": free + 1, "extrapolate": _last_other_weights(writer, base)})
    if request.skip_round:
        tables.append({"round": free, "extrapolate": _last_other_weights(writer, last)})
    if request.write_off is not None:
        if request.write_off < current - 1:
            raise InputError(f"round {request.write_off} is counted already: the run has {current - 1}")
        through = min(request.write_off, max(current, writer.rounds))
        tables += [{"round": number, "back_to": number - 1} for number in range(current, through + 1)]
    if any(table["round"] > writer.rounds for table in tables):
        raise InputError(f"the run has no round left for that; it has {writer.rounds} in all")
    if cohort:  # after the last round, its survey may still be waiting
        tables.append({"round": current, **cohort})
    return tuple(convert(table, Change) for table in tables)


def _rollback_base(writer: Writer, number: int) -> Checkpoint:
    journal, plan = writer.journal, writer.plan
    if number >= journal.committed:
        raise InputError(f"the run has {journal.committed} rounds, so it cannot go back to round {number}")
    if number and number not in (kept := journal.checkpoints.rounds()):
        raise InputError(f"round {number} is not kept; the newest that are: {listing(reversed(kept))}")
    source, last = read_checkpoint(journal.folder, number), writer.coordinator.checkpoint
    # A device keeps its last few states, and has gained at most one in each round since it last counted.
    most = max(2, plan.experiment.server.keep_states)
    if last.counted != source.counted and journal.committed - number >= most:
        raise InputError(
            f"devices may no longer have their state of round {number}, since server.keep_states is {most}. "
            f"Go back to round {journal.committed - most + 1} or later, or export and start a new run"
        )
    return source


def _last_other_weights(writer: Writer, base: Checkpoint) -> int:
    """The newest kept round that led to this checkpoint, and has other weights."""
    journal, course = writer.journal, writer.plan.course
    for number in reversed([0, *journal.checkpoints.rounds()]):
        is_before = number < base.round and not course.is_undone(number)
        if is_before and not np.array_equal(read_checkpoint(journal.folder, number).weights, base.weights):
            return number
    raise InputError(
        "no round has moved the weights by then, so there is no step to repeat, and nothing to lose. "
        "Start a new run from other weights, as another seed gives a built-in model"
    )
