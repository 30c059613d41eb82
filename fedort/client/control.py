"""The link between a client and the program around it: stopping, eligibility and progress."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fedort.core.errors import FedortError
from fedort.core.waiting import in_slices
from fedort.wire import federation_pb2 as pb

ActivityStage = Literal["downloading", "training", "uploading", "reported"]
_STAGES = {
    "downloading": pb.STAGE_DOWNLOADING,
    "training": pb.STAGE_TRAINING,
    "uploading": pb.STAGE_UPLOADING,
    "reported": pb.STAGE_UNSPECIFIED,
}
_ELIGIBILITY_SECONDS = 1.0  # between two questions to the hook
_LONGEST_PAUSE_SECONDS = 60.0  # between two calls of a data function that has nothing


@dataclass(frozen=True)
class Activity:
    """What a client is doing. `done` and `total` are bytes in a transfer, and otherwise steps."""

    stage: ActivityStage
    round: int
    done: int
    total: int
    loss: float | None = None


class Stopped(Exception):
    """The program has asked the client to stop."""


class Unavailable(FedortError):
    """The device cannot work just now, so its seat should go to another."""


class Control:
    """Holds the stop flag and the program's hooks. The client consults it between steps."""

    def __init__(
        self,
        eligible: Callable[[], bool] | None = None,
        on_progress: Callable[[Activity], object] | None = None,
    ) -> None:
        self.stopping = threading.Event()
        self._eligible = eligible
        self._on_progress = on_progress
        self._ask_again_at = 0.0
        self.progress: tuple[pb.Stage, float] = pb.STAGE_UNSPECIFIED, 0.0  # the last, and when it was made

    def advance(self, stage: pb.Stage) -> None:
        """Note progress, which the heartbeats report."""
        self.progress = stage, time.monotonic()

    def check(self) -> None:
        if self.stopping.is_set():
            raise Stopped

    def pause(self, seconds: float) -> None:
        in_slices(self.stopping.wait, seconds)
        self.check()

    def check_eligible(self) -> None:
        """Raise Stopped or Unavailable if the client should not go on."""
        self.check()
        if self._eligible and (now := time.monotonic()) >= self._ask_again_at:
            if not self._eligible():
                raise Unavailable
            self._ask_again_at = now + _ELIGIBILITY_SECONDS

    def stand_by(self, has_data: Callable[[], bool]) -> None:
        """Wait until the device is eligible and has something to train on."""
        pause = _ELIGIBILITY_SECONDS
        while True:
            self.pause(pause)
            if self._eligible is None or self._eligible():
                if has_data():
                    return
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def tell(
        self, stage: ActivityStage, number: int, done: int, total: int, loss: float | None = None
    ) -> None:
        self.advance(_STAGES[stage])
        if self._on_progress:
            self._on_progress(Activity(stage, number, done, total, loss))
