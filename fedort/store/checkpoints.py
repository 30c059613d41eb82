"""One file for each round, which holds the weights, the strategy's state and the privacy ledger together."""

from pathlib import Path

import msgspec

from fedort.core.messages import Checkpoint, Ledger, Timeline
from fedort.store.tensors import numbered, numbers_in, read_tensors, write_tensors

_STATE = "state/"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def rounds(self) -> list[int]:
        return numbers_in(self.folder)

    def write(self, checkpoint: Checkpoint) -> None:
        tensors = {"weights": checkpoint.weights} | {_STATE + k: v for k, v in checkpoint.state.items()}
        facts = {
            "cohort": checkpoint.cohort,
            "metrics": checkpoint.metrics,
            "timeline": msgspec.to_builtins(checkpoint.timeline),
            "counted": checkpoint.counted,
            "ledger": msgspec.to_builtins(checkpoint.ledger),
            "resting": checkpoint.resting,
        }
        write_tensors(numbered(self.folder, checkpoint.round), tensors, facts)

    def read(self, number: int) -> Checkpoint:
        tensors, facts = read_tensors(numbered(self.folder, number), "checkpoint")
        weights = tensors.pop("weights")
        state = {name.removeprefix(_STATE): tensor for name, tensor in tensors.items()}
        return Checkpoint(
            number,
            weights,
            state,
            tuple(facts["cohort"]),
            facts["metrics"],
            msgspec.convert(facts["timeline"], Timeline),
            facts["counted"],
            facts["ledger"] and msgspec.convert(facts["ledger"], Ledger),
            tuple(facts["resting"]),
        )

    def remove(self, number: int) -> None:
        numbered(self.folder, number).unlink()
