"""A run's metrics.jsonl: one line for each round, each with a checksum."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from fedort.core.files import replacing
from fedort.core.system import system
from fedort.rounds.messages import Metrics
from fedort.store.checkpoints import Checkpoints
from fedort.store.checksums import KEY, DamagedError, parse_object, verified, with_checksum


class History:
    """A snapshot of metrics.jsonl. A lost line is restored from the next round's checkpoint."""

    def __init__(self, path: Path, checkpoints: Checkpoints, has_checksums: bool) -> None:
        self._path, self._checkpoints = path, checkpoints
        self.kept = checkpoints.rounds()  # listed first, so that a live run's lines cannot seem to lag
        self.lines: dict[int, Metrics] = {}  # the sound ones, by round
        self.ends_damaged = False
        stored = system.patiently(path.read_bytes) if path.exists() else b""
        # What follows the last newline is a line that a crash has cut short.
        for place, text in enumerate(stored.split(b"\n")[:-1], start=1):
            self.ends_damaged = True
            with suppress(ValueError, KeyError, msgspec.DecodeError):
                content = parse_object(text)
                line = verified(content, required=has_checksums)
                if KEY in content or line["round"] == place:
                    self.lines[line["round"]], self.ends_damaged = line, False

    @property
    def recorded(self) -> int:
        """The last round that is known to have been recorded. Only the newest checkpoint can lack a line."""
        return max(0, *self.lines, max(self.kept, default=0) - 1)

    @property
    def reached(self) -> int:
        """The last round that is known to have been committed."""
        return max([0, *self.lines, *self.kept])

    def all(self) -> list[Metrics]:
        """The line of every recorded round."""
        if self.ends_damaged and self.recorded < self.reached:
            raise DamagedError(f"{self._path}: its last line is damaged; resume the run to write it again")
        return self.through(self.recorded)

    def through(self, last: int) -> list[Metrics]:
        return [self.lines.get(number) or self._copy_of(number) for number in range(1, last + 1)]

    def _copy_of(self, number: int) -> Metrics:
        with suppress(DamagedError):
            if line := self._checkpoints.facts(number + 1).previous_line:
                return line
        raise DamagedError(
            f"{self._path}: the line of round {number} is missing or damaged, and no checkpoint has a copy. "
            "Restore the file, or export the model and start a new run from it"
        )


def append_line(path: Path, metrics: Metrics) -> None:
    """Append one round's metrics durably."""
    with system.patiently(lambda: path.open("ab")) as file:
        file.write(_encode(metrics))
        file.flush()
        system.flush(file.fileno())


def write_lines(path: Path, lines: Iterable[Metrics]) -> None:
    """Make the file hold exactly these lines. Where cutting it is enough, a full disk does not matter."""
    content = b"".join(map(_encode, lines))
    if not path.exists() or not (present := path.read_bytes()).startswith(content):
        with replacing(path) as file:
            file.write(content)
    elif present != content:
        system.patiently(lambda: os.truncate(path, len(content)))
        system.sync(path)


def _encode(metrics: Metrics) -> bytes:
    return json.dumps(with_checksum(metrics), allow_nan=False).encode() + b"\n"
