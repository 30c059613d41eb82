"""The reading side of a run's folder. docs/formats.md describes the files."""

import logging
import os
from pathlib import Path
from typing import Any, Literal

import msgspec

from fedort.config.settings import PLAIN, Change, Schema, TextFormat
from fedort.config.validation import flatten
from fedort.core.arguments import checked
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, listing
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.rounds.personal import ParameterSplit, personal_names, with_own_weights
from fedort.rounds.program import OWN_WEIGHTS
from fedort.rounds.stopping import Watch
from fedort.store.bundle import INDEX, TENSORS, Bundle
from fedort.store.checkpoints import Checkpoints
from fedort.store.checksums import FIRST_FORMAT, DamagedError, parse_object, reading, verified
from fedort.store.client_states import ClientStates
from fedort.store.documents import read_document
from fedort.store.export import export
from fedort.store.history import History
from fedort.store.hub_formats import export_peft, export_safetensors
from fedort.store.modules import Module, load_into

log = logging.getLogger(__name__)

FORMAT = 2

HEADER = "run.json"
METRICS = "metrics.jsonl"
BUNDLE = "bundle"
ROUNDS = "rounds"
CLIENTS = "clients"
LABELS = "labels.json"
BASELINES = "baselines.json"
OPERATIONS = "operations.json"
REQUESTS = "requests"
OLD_FIXED_COHORT = "unmasking.json"  # format 1 kept it here, and not in the header
OWN_FILES = (
    HEADER,
    METRICS,
    BUNDLE,
    ROUNDS,
    CLIENTS,
    LABELS,
    BASELINES,
    OPERATIONS,
    REQUESTS,
    OLD_FIXED_COHORT,
)

_RELIED_ON = {"rounds", "data.holdout", "strategy.personal", "privacy.epsilon", "privacy.noise_multiplier"}

RoundChoice = int | Literal["best"] | None


class FixedCohort(msgspec.Struct, frozen=True):
    """The only clients with which a round may be repeated."""

    round: int
    clients: tuple[str, ...] = msgspec.field(name="survivors")


class Steering(msgspec.Struct, frozen=True):
    """The changes that an operator made with one command."""

    id: str
    time: float
    changes: tuple[Change, ...]


class RunHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The content of run.json."""

    format: int = FORMAT
    id: str  # random, so that a device never takes its state from one run into another
    driver: str  # "simulate" or "server"
    experiment: dict[str, Any]  # resolved: defaults filled in, paths absolute
    identity: dict[str, Any]  # whatever decides the result, under dotted keys; files by digest
    versions: dict[str, str]
    schema: Schema = PLAIN  # with what was inferred from the data and, before round 1, its statistics
    # The journal fills these in.
    bundle: str | None = None  # the digest of the bundle's index, which has those of its other files
    fixed_cohort: FixedCohort | None = msgspec.field(default=None, name="pin")
    # For each of the newest round's secure surveys, the only clients with which it may be repeated.
    fixed_surveys: dict[str, FixedCohort] = {}
    diverged: str | None = None  # why, if that ended the last start
    asked_round: int = 0  # the last for which devices were asked for updates with local noise
    steered: tuple[Steering, ...] = ()
    submitted: bool = False  # to a queue, which keeps it as it was then
    copied: float | None = None  # when a backup made this copy, until it is resumed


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
        history = self._history()
        return [number for number in history.kept if number <= history.recorded]

    @property
    def best_round(self) -> int | None:
        """The round with the best `stopping.metric`, once there is one."""
        return Watch(self.experiment, self.metrics).best_round

    @property
    def label_counts(self) -> dict[str, list[int]]:
        """For a simulated classifier, the examples of each class that up to 100 of its clients hold."""
        path = self.folder / LABELS
        with reading(path, "file"):
            counts = verified(parse_object(path.read_bytes()), required=False) if path.exists() else {}
            return msgspec.convert(counts, dict[str, list[int]])

    @property
    def baselines(self) -> dict[str, dict[str, Any]]:
        """The scores of any baselines: "pooled", and for each site "alone/ID"."""
        path = self.folder / BASELINES
        with reading(path, "file"):
            found = verified(parse_object(path.read_bytes()), required=True) if path.exists() else {}
            is_current = found.get("rounds") == self._history().recorded
            return msgspec.convert(found["scores"], dict[str, dict[str, Any]]) if is_current else {}

    def weights(self, round: RoundChoice = None, *, client: str | None = None) -> dict[str, Array]:
        """The parameters by name after a round: by default the newest, and 0 for the untrained model.

        Personal parameters are those of a simulated `client`, or else as they were before training.
        """
        return read_bundle(self.folder).manifest.split(self._weights(self._checkpoint(round), client))

    def export(
        self,
        path: str | os.PathLike[str],
        round: RoundChoice = None,
        *,
        client: str | None = None,
        format: Literal["onnx", "safetensors", "peft"] = "onnx",
    ) -> Path:
        """Write the user's own graph with the same values that `weights` gives.

        "safetensors" and "peft" write folders, which transformers and PEFT load with `from_pretrained`.
        """
        target = Path(path)
        for name in OWN_FILES:
            if target.resolve().is_relative_to((self.folder / name).resolve()):
                raise InputError(f"{target}: that would alter the run's {name}; export somewhere else")
        checkpoint = self._checkpoint(round)
        weights = self._weights(checkpoint, client)
        if checkpoint.round > self._history().recorded:
            epsilon = checkpoint.metrics.get("epsilon")
            spent = f", and has spent ε = {epsilon:.4g}" if epsilon else ""
            log.info("round %d has no line in %s yet%s", checkpoint.round, self.folder / METRICS, spent)
        if client is None:
            self._warn_of_personal("the export", "--client ID")
        bundle, schema = read_bundle(self.folder), read_schema(self.folder)
        if format == "onnx":
            return export(bundle, weights, target, schema, read_layout(self.folder))
        if schema.scales_target:
            log.warning("its outputs are standardized targets; fedort inspect shows their mean and deviation")
        return (export_peft if format == "peft" else export_safetensors)(bundle, weights, schema, target)

    def load_into(self, module: Module, round: RoundChoice = None, *, client: str | None = None) -> None:
        """Put the values that `export` would write into a PyTorch module's parameters and buffers."""
        load_into(module, read_bundle(self.folder), self._weights(self._checkpoint(round), client))
        if self._header.schema.scales_target:
            log.warning(
                "the module gives standardized targets; fedort inspect shows their mean and deviation"
            )
        if client is None:
            self._warn_of_personal("the module", "run.load_into(module, client=ID)")

    def _warn_of_personal(self, target: str, option: str) -> None:
        if personal := self._split().personal_names:
            way_out = f"; take one client's with {option}" * (self._header.driver == "simulate")
            log.warning(
                "%s stayed on the clients, so %s has them untrained%s", listing(personal), target, way_out
            )

    def _history(self) -> History:
        return read_history(self.folder, self._header)

    def _split(self) -> ParameterSplit:
        manifest = read_bundle(self.folder).manifest
        return ParameterSplit(manifest, personal_names(manifest, self.experiment["strategy"]["personal"]))

    def _weights(self, checkpoint: Checkpoint, client: str | None) -> Weights:
        if client is None:
            return checkpoint.weights
        split, states = self._split(), ClientStates(self.folder / CLIENTS)
        one_model = (
            f"{self.folder}: the run has no strategy.personal or own_weights, so all clients have one model"
        )
        if not (split.personal_names or checkpoint.counted):
            raise InputError(one_model)
        if self._header.driver != "simulate":
            raise InputError(f"{self.folder}: personal parameters never leave a real device")
        # Format 1 has only the cohort to tell which state belongs to the round.
        counted = (dict.fromkeys(checkpoint.cohort, checkpoint.round) | checkpoint.counted).get(client)
        refusal = f"{self.folder}: client {client} has no parameters of round {checkpoint.round}"
        if counted and counted not in states.rounds(client):
            path = states.path(client, counted)
            raise InputError(f"{refusal}: only its latest are kept, and {path} is not there")
        is_undone = not counted and self.experiment.get("changes")  # any state is of a round that is undone
        if is_undone or not (state := states.read(client, checkpoint.round, counted or 0)):
            example = f"; ids are like {checkpoint.cohort[0]}" if checkpoint.cohort else ""
            why = "only its latest are kept" if states.rounds(client) else f"it has not trained{example}"
            raise InputError(f"{refusal}: {why}")
        if not state.keys() & {"personal", OWN_WEIGHTS}:
            raise InputError(one_model)
        shared, personal = split.apart(checkpoint.weights)
        return with_own_weights(split.together(shared, state.get("personal", personal)), state)

    def _checkpoint(self, choice: RoundChoice) -> Checkpoint:
        while True:
            history = self._history()
            try:
                return read_checkpoint(self.folder, self._resolve(choice, history))
            except InputError as error:
                if self._history().kept != history.kept:  # a newer round has just displaced that one
                    continue
                if choice is None and isinstance(error, DamagedError):
                    raise DamagedError(f"{error}. Name an earlier round, or resume the run") from None
                raise

    def _resolve(self, choice: RoundChoice, history: History) -> int:
        """The number of the chosen round.

        A round counts from its commit on, so a callback finds its own, and lost metrics do not matter.
        """
        kept = history.kept
        if not history.reached and choice != 0:
            raise InputError(f"{self.folder}: the run has not completed a round yet")
        number = self.best_round if choice == "best" else history.reached if choice is None else choice
        if number is None:
            raise InputError(f"{self.folder}: no round has been evaluated yet, so none is the best")
        if number in (0, history.reached, *kept) or not kept:
            return int(number)
        unbroken = kept[-1] - kept[0] < len(kept)
        have = f"{kept[0]} to {kept[-1]}" if unbroken else listing(kept)
        hint = "; keep_best = true would have kept it" * (choice == "best")
        path = Checkpoints(self.folder / ROUNDS).path(number)
        raise InputError(f"{path}: round {number} is not kept; it has rounds {have}{hint}")


def is_run(path: Path) -> bool:
    return (path / HEADER).is_file()


def read_header(folder: Path) -> RunHeader:
    header = read_document(folder / HEADER, RunHeader, FORMAT, "run")
    with reading(folder / HEADER, "file"):  # format 1 has no checksum, so look for what readers rely on
        Watch(header.experiment)
        if lacking := _RELIED_ON.difference(flatten(header.experiment)):
            raise KeyError(min(lacking))
    return header


def read_schema(folder: Path) -> Schema:
    schema = read_header(folder).schema
    if schema.awaits_statistics:
        raise InputError(f"{folder}: the run has yet to gather its statistics, which the model depends on")
    return schema


def read_layout(folder: Path) -> TextFormat:
    """What the experiment says of its tables' columns, which holds for new tables too."""
    data = read_header(folder).experiment["data"]
    return msgspec.convert({key: data.get(key) for key in ("header", "columns")}, TextFormat)


def read_bundle(folder: Path) -> Bundle:
    """The run's bundle, whose index must be the one that the run began with."""
    bundle = Bundle.open(folder / BUNDLE)
    if read_header(folder).bundle not in (None, bundle.digest):
        raise DamagedError(f"{bundle.folder / INDEX}: the file is damaged, or is another run's; restore it")
    return bundle


def read_checkpoint(folder: Path, number: int) -> Checkpoint:
    if number == 0:
        return Checkpoint(0, read_bundle(folder).verify(TENSORS).initial_weights())
    return Checkpoints(folder / ROUNDS).read(number)


def read_history(folder: Path, header: RunHeader | None) -> History:
    has_checksums = header is not None and header.format >= FIRST_FORMAT
    return History(folder / METRICS, Checkpoints(folder / ROUNDS), has_checksums)


def read_metrics(folder: Path) -> list[Metrics]:
    return read_history(folder, read_header(folder) if is_run(folder) else None).all()
