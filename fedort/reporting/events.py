"""Writes metrics as TensorBoard's event files."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fedort.config.experiment import PathLike
from fedort.core.arguments import checked
from fedort.core.errors import InputError
from fedort.core.extras import require
from fedort.reporting.trials import numbers
from fedort.rounds.messages import Metrics


@checked
@contextmanager
def tensorboard(folder: PathLike) -> Iterator[Callable[[Metrics], None]]:
    """Yields an `on_round` function that logs each number in the metrics to `folder`, under its key.

    Nothing is written before the first round. Rounds that are logged again replace the earlier ones.
    """
    with closing(EventLog(Path(folder))) as log:
        yield log.write


class EventLog:
    """A TensorBoard event file that is flushed at once. SummaryWriter's queue would lose rounds on a kill."""

    def __init__(self, folder: Path) -> None:
        self._library = require("tensorboardX", "tensorboard", "TensorBoard logging")
        self._folder = folder.absolute()  # the library takes a name such as "s3://…" for an address
        self._file: Any = None
        if blocker := next((path for path in (folder, *folder.parents) if path.is_file()), None):
            raise InputError(f"{blocker}: this is a file, and TensorBoard's events need a folder")

    def write(self, line: Metrics, when: float | None = None) -> None:
        """Log one round, as of the timestamp `when` or else now."""
        when = when or time.time()
        if self._file is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            self._file = self._library.RecordWriter(str(self._folder / name))
            self._event(wall_time=when, file_version="brain.Event:2")
            self._event(wall_time=when, step=line["round"], session_log={"status": "START"})
        values = [{"tag": key, "simple_value": value} for key, value in numbers(line).items()]
        self._event(wall_time=when, step=line["round"], summary={"value": values})
        self._file.flush()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _event(self, **fields: Any) -> None:
        self._file.write(self._library.proto.event_pb2.Event(**fields).SerializeToString())
