"""What the simulator and the server both do around the coordinator: set a run up, and keep its record."""

import errno
import logging
import platform
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import IO, Literal

from fedort.config.experiment import Experiment
from fedort.config.settings import Schema, StrategySettings
from fedort.config.validation import flatten, plain
from fedort.coordinator.coordinator import Coordinator
from fedort.coordinator.effects import Assign, Commit, Effect, Order, Record
from fedort.core.errors import FedortError, InputError
from fedort.data.dataset import Dataset
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.statistics import Moments, standardized
from fedort.data.sources import read_test
from fedort.engine.compute import DEFAULT, Compute
from fedort.engine.wheels import WHEELS
from fedort.preparation.prepare import build_bundle, model_identity
from fedort.privacy.noise import SeededNoise, secret_noise
from fedort.rounds.messages import Checkpoint
from fedort.rounds.personal import ParameterSplit, personal_names
from fedort.run.budget import announce, correct_epsilon, resolve_noise
from fedort.run.callbacks import Callback, Callbacks
from fedort.run.identity import INFERRED, check_resumable, describe, identity_of, resolve_defaults
from fedort.run.recorder import OnRound, Recorder, check_stopping
from fedort.run.recovery import resume
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal
from fedort.store.run import BUNDLE, Header, read_bundle
from fedort.strategies import Strategy, protection, soundness
from fedort.strategies.aggregator import Aggregator
from fedort.strategies.named import make_strategy

log = logging.getLogger(__name__)

Driver = Literal["simulate", "server"]

_LIBRARIES = ("fedort", *WHEELS, "onnx", "onnx-ir", "numpy", "grpcio")


@dataclass(frozen=True)
class Hooks:
    """What a program passes beside the experiment."""

    strategy: Strategy | None = None
    callbacks: Iterable[Callback] = ()
    on_round: OnRound | None = None
    compute: Compute = DEFAULT


def checked_strategy(experiment: Experiment, given: Strategy | None = None) -> Strategy:
    """The strategy, after every check that needs neither the model nor the data."""
    strategy = make_strategy(experiment.strategy) if given is None else given
    soundness.check(strategy, experiment)
    return strategy


@contextmanager
def open_host(experiment: Experiment, folder: Path, driver: Driver, hooks: Hooks) -> Iterator["Host"]:
    try:
        with closing(Journal(folder)) as journal, closing(Host(experiment, journal, driver, hooks)) as host:
            yield host
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise FedortError(
            f"{folder}: {error.strerror}. Completed rounds are intact: free some space, perhaps set "
            "keep_rounds, and the same command goes on"
        ) from None


class Host:
    """Opens or resumes a run: prepares the model, and from `start` on commits each round to disk."""

    coordinator: Coordinator
    aggregator: Aggregator
    schema: Schema

    def __init__(self, experiment: Experiment, journal: Journal, driver: Driver, hooks: Hooks) -> None:
        self.folder = journal.folder
        self.journal = journal
        if hooks.strategy is not None:
            _check_not_overruled(experiment.strategy)
        self.experiment = experiment = resolve_defaults(experiment, journal)
        self.run_id = journal.header.id if journal.header else secrets.token_hex(16)
        self.compute = hooks.compute
        self._driver = driver
        self._hooks = hooks
        self._strategy = checked_strategy(experiment, hooks.strategy)
        self._callbacks = Callbacks(experiment.callbacks, hooks.callbacks)
        if not hooks.callbacks:
            check_stopping(experiment)
        self._spool_file: IO[bytes] | None = None
        self._round_began: float | None = None

        self._identity = identity_of(experiment, driver)
        if hooks.strategy:
            self._identity["strategy.name"] = describe(hooks.strategy)
        if journal.settled:
            self.bundle = read_bundle(journal.folder).verify()
        else:
            self.bundle = build_bundle(experiment.model, experiment.seed, journal.staged_bundle)
        self.bundle.check_engine(self.compute.engine)
        self.bundle.check_batch(experiment.local.batch_size, "local.batch_size")
        self._identity |= model_identity(experiment.model, self.bundle)
        check_resumable(journal, driver, experiment.rounds, self._identity, whole=False)
        manifest = self.bundle.manifest
        self._split = ParameterSplit(manifest, personal_names(manifest, experiment.strategy.personal))
        protection.check_statistics(experiment, self._split)

        self.test_examples = read_test(experiment.data)

    def start(
        self, population: int | None, digests: Mapping[str, str | None], schema: Schema | None = None
    ) -> None:
        """Begin or resume the run. `digests` are those of the inputs that only the driver reads, by key.

        A driver that has training data passes the `schema` that it completed from that.
        """
        journal = self.journal
        self._read_test(schema)
        cohort = self.experiment.round.clients or population
        assert cohort is not None
        if population and cohort > population:
            raise InputError(f"round.clients is {cohort}, but data.train holds only {population} clients")
        sizes = {"data.clients": population, "round.clients": cohort}
        self.experiment = experiment = resolve_noise(self.experiment.override(sizes), journal)
        self._identity["privacy.noise_multiplier"] = experiment.privacy.noise_multiplier
        self._identity |= {key: digest and f"sha256:{digest}" for key, digest in digests.items()} | sizes
        check_resumable(journal, self._driver, experiment.rounds, self._identity, whole=True)
        if journal.header and journal.header.identity == self._identity:
            self.schema = journal.header.schema  # statistics are gathered once
        schedule = soundness.plan(self._strategy, experiment)
        noise = SeededNoise(experiment.seed) if self._driver == "simulate" else secret_noise
        self.aggregator = Aggregator(self._strategy, self._split, experiment, self._spool, noise)
        if journal.committed:
            checkpoint = resume(journal, experiment, self.aggregator, simulated=self._driver == "simulate")
        else:
            checkpoint = Checkpoint(0, self.bundle.initial_weights())
        self._recorder = Recorder(
            experiment,
            journal,
            self.bundle,
            self.compute,
            self._preprocessed_test(),
            self._callbacks,
            self._hooks.on_round,
            self.aggregator.mechanism,
        )
        if overdraft := self._recorder.check_budget(checkpoint):
            if not (checkpoint.round and journal.header):
                raise InputError(f"{overdraft}; raise that, or privacy.noise_multiplier")
            self.experiment = experiment.override(
                {"rounds": journal.header.experiment["rounds"]}
            )  # not extended
        pinned = journal.pinned() if experiment.privacy.secure_aggregation else ()

        self._recorder.prune(checkpoint)  # first, in case the disk is full
        journal.start(self._header(self.schema))
        self.bundle = Bundle.open(journal.folder / BUNDLE)
        if self.aggregator.mechanism:
            checkpoint = correct_epsilon(self.aggregator.mechanism, journal, checkpoint)
        self.coordinator = Coordinator(experiment, self.aggregator, schedule, checkpoint, pinned)
        if experiment.privacy.clip:
            announce(experiment, is_simulated=self._driver == "simulate")
        self._idle_since = time.monotonic()
        if self._recorder.stopped and journal.committed == journal.recorded:
            self.coordinator.stop()
            log.info("%s stopped after round %d: %s", self.folder, journal.recorded, self._recorder.stopped)
        elif journal.recorded == experiment.rounds:
            log.info("%s already has its %d rounds", self.folder, journal.recorded)
        elif journal.committed:
            log.info("resuming %s after round %d", self.folder, journal.committed)
        if experiment.data.test and self._split.personal_names:
            log.warning(
                "data.test is scored with untrained personal parameters; data.holdout uses each client's"
            )

    def standardize(self, sites: Mapping[str, Moments]) -> None:
        """Complete the schema with the clients' statistics, durably."""
        schema = standardized(self.schema, sites)
        self.journal.start(self._header(schema))
        self.schema = schema
        self._recorder.test = self._preprocessed_test()
        log.info("standardizing by the statistics of %d clients", len(sites))

    def recover(self, now: float) -> list[Effect]:
        """What is left of a round that an earlier process committed but did not record."""
        unrecorded = self.journal.committed > self.journal.recorded
        return self.coordinator.committed(self.coordinator.checkpoint, now) if unrecorded else []

    def carry_out(self, effects: list[Effect], clock: Callable[[], float]) -> list[Order]:
        """Do whatever concerns the run's folder, and return what is left for the clients."""
        orders: list[Order] = []
        for effect in effects:
            match effect:
                case Commit(checkpoint):
                    self.journal.commit(timed := self._timed(checkpoint))
                    orders += self.carry_out(self.coordinator.committed(timed, clock()), clock)
                case Record():
                    self._recorder.record(effect)
                    if self._recorder.stopped:
                        self.coordinator.stop()
                    self._round_began, self._idle_since = None, time.monotonic()
                case _:
                    if isinstance(effect, Assign) and effect.task.kind == "train":
                        self.note_work()
                        if self.experiment.privacy.local_noise:
                            self.journal.note_asked(effect.task.round)
                    orders.append(effect)
        return orders

    def note_work(self) -> None:
        """A round's `seconds` leave out any wait for its first clients."""
        self._round_began = self._round_began or time.monotonic()

    def close(self) -> None:
        if self._spool_file:
            self._spool_file.close()

    def _read_test(self, schema: Schema | None) -> None:
        examples, signature = self.test_examples, self.bundle.signature
        self.schema = schema or infer(self.experiment.data.schema, signature, [], examples)
        self._test = gather(examples, self.schema, signature, HOST_BYTES) if examples else None
        self.test_examples = None
        keys = flatten({"data": plain(self.schema)})
        self._identity |= {key: keys[key] for key in INFERRED}
        self._identity["data.test"] = self._test and f"sha256:{self._test.digest()}"

    def _preprocessed_test(self) -> Dataset | None:
        return self._test and preprocess(self._test, self.schema.provisional(), self.bundle.signature)

    def _spool(self) -> IO[bytes]:
        self.close()
        self._spool_file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        return self._spool_file

    def _timed(self, checkpoint: Checkpoint) -> Checkpoint:
        seconds = round(time.monotonic() - (self._round_began or self._idle_since), 6)
        return replace(
            checkpoint, metrics={"round": checkpoint.round, "seconds": seconds} | checkpoint.metrics
        )

    def _header(self, schema: Schema) -> Header:
        settings = self.experiment.to_dict()
        if self._hooks.strategy:
            settings["strategy"] = {
                "name": self._identity["strategy.name"],
                "personal": settings["strategy"]["personal"],
            }
        installed = {
            dist.name: dist.version for name in _LIBRARIES for dist in metadata.distributions(name=name)
        }
        if self._driver == "simulate":  # a server does not train
            installed |= {"engine": self.compute.engine, "device": self.compute.device}
        return Header(
            id=self.run_id,
            driver=self._driver,
            experiment=settings,
            identity=self._identity,
            versions={"python": platform.python_version()} | installed,
            schema=schema,
        )


def _check_not_overruled(settings: StrategySettings) -> None:
    for key, value in plain(settings).items():
        if value is not None and key not in ("name", "personal"):
            raise InputError(f"strategy.{key} would have no effect on the Strategy that was passed; unset it")
