"""A run's folder, as its readers see it. docs/formats.md describes the files."""

import json
import logging
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from fedort.core.arguments import checked
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, listing
from fedort.core.messages import Checkpoint, Metrics
from fedort.core.settings import PLAIN, Schema
from fedort.core.split import Split, personal_names
from fedort.core.watch import Watch
from fedort.store.bundle import Bundle
from fedort.store.checkpoints import Checkpoints
from fedort.store.client_states import ClientStates
from fedort.store.documents import read_document
from fedort.store.export import export

log = logging.getLogger(__name__)

FORMAT = 1

HEADER = "run.json"
METRICS = "metrics.jsonl"
BUNDLE = "bundle"
ROUNDS = "rounds"
CLIENTS = "clients"
LABELS = "labels.json"
UNMASKING = "unmasking.json"

RoundChoice = int | Literal["best"] | None


class Header(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str  # random, so that a device never takes its state from one run into another
    driver: str  # "simulate" or "server"
    experiment: dict[str, Any]  # resolved: defaults filled in, paths absolute
    identity: dict[str, Any]  # whatever decides the result, under dotted keys; files by digest
    versions: dict[str, str]
    schema: Schema = PLAIN  # with what was inferred from the data and, before round 1, its statistics


@checked
class Run:
    """The results in a run's folder. It is safe to read them while the run goes on."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self._header = read_header(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def experiment(self) -> dict[str, Any]:
        """The resolved settings."""
        return self._header.experiment

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One entry for each completed round."""
        return read_metrics(self.folder)

    @property
    def kept_rounds(self) -> list[int]:
        """The completed rounds whose weights are on disk."""
        completed = len(self.metrics)
        return [number for number in Checkpoints(self.folder / ROUNDS).rounds() if number <= completed]

    @property
    def best_round(self) -> int | None:
        """The round with the best `stopping.metric`, once there is one."""
        return Watch(self.experiment, self.metrics).best_round

    @property
    def label_counts(self) -> dict[str, list[int]]:
        """For a simulated classifier, the examples of each class that up to 100 of its clients hold."""
        path = self.folder / LABELS
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def weights(self, round: RoundChoice = None, *, client: str | None = None) -> dict[str, Array]:
        """The parameters by name after a round: by default the last, and 0 for the untrained model.

        Personal parameters are those of a simulated `client`, or else as they were before training.
        """
        return Bundle.open(self.folder / BUNDLE).manifest.split(self._weights(round, client))

    def export(
        self, path: str | os.PathLike[str], round: RoundChoice = None, *, client: str | None = None
    ) -> Path:
        """Write the user's own graph with the same values that `weights` gives."""
        target = Path(path)
        for name in (HEADER, METRICS, BUNDLE, ROUNDS, CLIENTS, LABELS, UNMASKING):
            if target.resolve().is_relative_to((self.folder / name).resolve()):
                raise InputError(f"{target}: that would alter the run's {name}; export somewhere else")
        weights = self._weights(round, client)
        if client is None and (personal := self._split().personal_names):
            way_out = "; take one client's with --client ID" * (self._header.driver == "simulate")
            log.warning(
                "%s stayed on the clients, so the export has them untrained%s", listing(personal), way_out
            )
        return export(Bundle.open(self.folder / BUNDLE), weights, target, read_schema(self.folder))

    def _split(self) -> Split:
        manifest = Bundle.open(self.folder / BUNDLE).manifest
        return Split(manifest, personal_names(manifest, self.experiment["strategy"]["personal"]))

    def _weights(self, number: RoundChoice, client: str | None) -> Weights:
        checkpoint = self._checkpoint(number)
        if client is None:
            return checkpoint.weights
        split, states = self._split(), ClientStates(self.folder / CLIENTS)
        if not split.personal_names:
            raise InputError(
                f"{self.folder}: the run has no strategy.personal, so all clients have one model"
            )
        if self._header.driver != "simulate":
            raise InputError(f"{self.folder}: personal parameters never leave a real device")
        if not (state := states.read(client, checkpoint.round)):
            example = f"; ids are like {checkpoint.cohort[0]}" if checkpoint.cohort else ""
            why = "only its latest are kept" if states.rounds(client) else f"it has not trained{example}"
            raise InputError(
                f"{self.folder}: client {client} has no parameters of round {checkpoint.round}: {why}"
            )
        return split.together(split.apart(checkpoint.weights)[0], state["personal"])

    def _checkpoint(self, number: RoundChoice) -> Checkpoint:
        while True:
            completed = len(self.metrics)
            try:
                return read_checkpoint(self.folder, self._resolve(number))
            except InputError:
                if len(self.metrics) == completed:  # or else a newer round has just displaced that one
                    raise

    def _resolve(self, choice: RoundChoice) -> int:
        kept = self.kept_rounds
        if not kept and choice != 0:
            raise InputError(f"{self.folder}: the run has not completed a round yet")
        number = self.best_round if choice == "best" else kept[-1] if choice is None else choice
        if number is None:
            raise InputError(f"{self.folder}: no round has been evaluated yet, so none is the best")
        if number == 0 or number in kept:
            return int(number)
        unbroken = kept[-1] - kept[0] < len(kept)
        have = f"{kept[0]} to {kept[-1]}" if unbroken else listing(kept)
        hint = "; keep_best = true would have kept it" * (choice == "best")
        raise InputError(f"{self.folder}: round {number} is not kept; it has rounds {have}{hint}")


def is_run(path: Path) -> bool:
    return (path / HEADER).is_file()


def read_header(folder: Path) -> Header:
    return read_document(folder / HEADER, Header, FORMAT, "run")


def read_schema(folder: Path) -> Schema:
    schema = read_header(folder).schema
    if schema.awaits_statistics:
        raise InputError(f"{folder}: the run has yet to gather its statistics, which the model depends on")
    return schema


def read_checkpoint(folder: Path, number: int) -> Checkpoint:
    if number == 0:
        return Checkpoint(0, Bundle.open(folder / BUNDLE).initial_weights())
    return Checkpoints(folder / ROUNDS).read(number)


def read_metrics(folder: Path) -> list[Metrics]:
    """The whole lines: a crash may have cut the last one short."""
    path = folder / METRICS
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    metrics = []
    for number, line in enumerate(lines, start=1):
        try:
            metrics.append(json.loads(line))
            if metrics[-1]["round"] != number:
                raise ValueError
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}: line {number} is not the record of round {number}") from None
    return metrics
