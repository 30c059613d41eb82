"""Checkpoint files: one for each round, with the weights, the strategy's state and the privacy ledger."""

from pathlib import Path

import msgspec

from fedort.core.files import remove
from fedort.rounds.messages import Checkpoint, Ledger, Metrics, Participation, Timeline
from fedort.store.checksums import reading
from fedort.store.tensors import numbered, numbers_in, read_facts, read_tensors, write_tensors

_STATE, _NOISE = "state/", "noise/"
_WHAT = "checkpoint"


class CheckpointFacts(msgspec.Struct, frozen=True):
    """The metadata of a checkpoint's file: everything but its arrays."""

    cohort: tuple[str, ...]
    metrics: Metrics
    timeline: Timeline
    counted: dict[str, int]
    ledger: Ledger | None
    excluded: tuple[str, ...] = msgspec.field(name="resting")
    participation: dict[str, Participation] = {}
    previous_line: Metrics | None = None  # of the round before, from which metrics.jsonl can be rebuilt


_FIELDS = [name for name in CheckpointFacts.__struct_fields__ if name != "previous_line"]


class Checkpoints:
    """The folder of a run's checkpoints, by round."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rounds(self) -> list[int]:
        return numbers_in(self.folder)

    def path(self, number: int) -> Path:
        return numbered(self.folder, number)

    def write(self, checkpoint: Checkpoint, previous_line: Metrics | None = None) -> None:
        tensors = {"weights": checkpoint.weights} | {_STATE + k: v for k, v in checkpoint.state.items()}
        tensors |= {_NOISE + name: buffers for name, buffers in checkpoint.noise.items()}
        facts = msgspec.to_builtins(CheckpointFacts(**{name: getattr(checkpoint, name) for name in _FIELDS}))
        write_tensors(self.path(checkpoint.round), tensors, facts | {"previous_line": previous_line})

    def read(self, number: int) -> Checkpoint:
        with reading(self.path(number), _WHAT):
            tensors, stored = read_tensors(self.path(number), _WHAT)
            weights, facts = tensors.pop("weights"), msgspec.convert(stored, CheckpointFacts)
        state, noise = (
            {name.removeprefix(kind): tensor for name, tensor in tensors.items() if name.startswith(kind)}
            for kind in (_STATE, _NOISE)
        )
        return Checkpoint(
            number, weights, state, noise=noise, **{name: getattr(facts, name) for name in _FIELDS}
        )

    def facts(self, number: int) -> CheckpointFacts:
        """Read a checkpoint's metadata alone, which is quick however large the model is."""
        with reading(self.path(number), _WHAT):
            return msgspec.convert(read_facts(self.path(number), _WHAT), CheckpointFacts)

    def remove(self, number: int) -> None:
        remove(self.path(number))
