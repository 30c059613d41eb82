"""The events that a driver passes to `Coordinator.handle`. Times are seconds on the driver's own clock."""

from collections.abc import Callable, Sequence
from typing import Literal

import msgspec

from fedort.aggregation.schedules import Schedule
from fedort.rounds.messages import Checkpoint, Metrics, Task, Timeline, Update

Cause = Literal["lost", "failed", "diverged"]


class Event(msgspec.Struct):
    """Something that a driver tells the coordinator."""


class Invite(Event):
    """Fill the open seats at random from `candidates`, which are sorted.

    `is_available` is asked only about the clients that are drawn, so a large population costs nothing.
    A `schedule` replaces the run's own until the round ends.
    """

    candidates: Sequence[str]
    now: float
    is_available: Callable[[str], bool] = bool
    schedule: Schedule | None = None


class Canvass(Event):
    """These are all the clients, sorted. The survey that waits for them asks those that it concerns."""

    candidates: Sequence[str]
    now: float


class Measure(Event):
    """Before anything else, ask the clients for the sums of so many features. The answer is `Measured`."""

    features: int


class Arrived(Event):
    """A client has finished its task. Its update is fetched later, if it is needed."""

    task: Task
    client: str


class Received(Event):
    """An update, or a sum of updates, has come. One that is late, repeated or unasked for is ignored."""

    task: Task
    update: Update


class Dropped(Event):
    """A client will not finish its task. Unless it was merely lost, it is barred from this round."""

    task: Task
    client: str
    cause: Cause


class Readmitted(Event):
    """A barred client may be invited again, for instance because it has restarted."""

    client: str


class Tick(Event):
    """Time has passed. At its deadline a round closes, or starts again if it lacks its quorum."""

    now: float


class Collected(Event):
    """The answer to `Collect`: aggregate what has been received, and leave out whoever still owes.

    A simulator adds where its virtual clock stands.
    """

    timeline: Timeline | None = None


class CollectionFailed(Event):
    """The other answer to `Collect`: start the round again. Barred clients stay out, or it would fail too."""

    reason: str


class Skip(Event):
    """Commit the round without training. The checkpoint records `excluded`.

    It has the weights and the states of `base`, or else those of the last round. `notes` join its metrics.
    """

    excluded: tuple[str, ...]
    base: Checkpoint | None = None
    notes: Metrics = {}
    timeline: Timeline | None = None


class Steered(Event):
    """The round's schedule has changed, or it will be skipped. So stop waiting under the old terms."""

    now: float


class Committed(Event):
    """The answer to `Commit`. After a restart, it finishes a round that was committed but not recorded."""

    now: float


class Stop(Event):
    """End the run with the round that has just been recorded."""
