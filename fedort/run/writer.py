"""Writes a planned run to its folder: starts or resumes it, and commits and records each round."""

import logging
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import metadata

import msgspec

from fedort.config.settings import Schema
from fedort.coordinator.coordinator import Coordinator, RoundState
from fedort.coordinator.effects import Assign, Commit, Effect, Record, Unanswered
from fedort.coordinator.events import Committed, Skip, Stop
from fedort.core.arrays import Array
from fedort.core.errors import DivergedError, InputError
from fedort.core.system import system
from fedort.data.schema.private_statistics import estimated
from fedort.data.schema.statistics import Moments, standardized
from fedort.engine.wheels import WHEELS
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.run.budget import announce, check_written_off, correct_epsilon
from fedort.run.plan import Plan
from fedort.run.recorder import Recorder
from fedort.run.recovery import resume
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal
from fedort.store.run import RunHeader, Steering
from fedort.strategies.aggregator import Aggregator
from fedort.strategies.soundness import population_of

log = logging.getLogger(__name__)

_LIBRARIES = ("fedort", *WHEELS, "onnx", "onnx-ir", "numpy", "grpcio")


class Writer:
    """Starts or resumes the run in `journal`, and carries out its coordinator's effects on the disk."""

    def __init__(self, plan: Plan, journal: Journal) -> None:
        self.plan, self.journal, self.schema = plan, journal, plan.schema
        self.rounds = plan.experiment.rounds  # fewer, if the privacy budget allows no extension
        # A private update is sent again as it was, whatever the rate. One that diverged was never stored.
        has_diverged = bool(journal.header and journal.header.diverged)
        self._may_be_repeating = plan.experiment.privacy.hides_clients and not has_diverged
        bundle = plan.bundle if journal.settled else Bundle.open(journal.staged_bundle)
        checkpoint = resume(plan, journal) if journal.committed else Checkpoint(0, bundle.initial_weights())
        self._recorder = Recorder(plan, journal, bundle)
        if overdraft := self._recorder.check_budget(checkpoint):
            if not (checkpoint.round and journal.header):
                raise InputError(f"{overdraft}; raise that, or privacy.noise_multiplier")
            self.rounds = journal.header.experiment["rounds"]

        for source in plan.course.sources(checkpoint.round):
            if 0 < source < checkpoint.round and source not in journal.checkpoints.rounds():
                raise InputError(f"{journal.folder}: a change needs round {source}, which is no longer kept")
        is_secret = bool(plan.mechanism and not plan.mechanism.is_seeded)
        if is_secret and journal.header and journal.header.copied and checkpoint.round < self.rounds:
            check_written_off(journal)

        self._recorder.prune(checkpoint)  # first, in case the disk is full
        journal.start(self._header(plan.schema))
        if is_secret and plan.experiment.privacy.blt:  # the buffers would undo the noise
            journal.checkpoints.folder.chmod(0o700)
            system.enforce_private_mode(journal.checkpoints.folder)
        if plan.mechanism:
            checkpoint = correct_epsilon(plan.mechanism, journal, checkpoint)
            announce(plan.experiment, plan.mechanism)
        population, schedule = population_of(plan.experiment), plan.experiment.strategy.schedule
        aggregator = Aggregator(plan.channels, plan.mechanism, population, journal.spool, schedule)
        self.coordinator = Coordinator(
            plan.experiment,
            plan.course.schedule,
            aggregator,
            plan.task,
            checkpoint,
            self._round_seconds,
            plan.judging.sites,
        )
        if (stopped := self._recorder.stopped) and journal.committed == journal.recorded:
            self.coordinator.handle(Stop())
            log.info("%s stopped after round %d: %s", journal.folder, journal.recorded, stopped)
        elif journal.recorded == plan.experiment.rounds:
            log.info("%s already has its %d rounds", journal.folder, journal.recorded)
        elif journal.committed:
            log.info("resuming %s after round %d", journal.folder, journal.committed)
        if plan.experiment.data.test and plan.channels.split.personal_names:
            log.warning(
                "data.test is scored with untrained personal parameters; data.holdout uses each client's"
            )
        self.on_record: Callable[[Metrics], object] = lambda metrics: None  # a driver's own `on_round`
        self._round_began: float | None = None
        self._idle_since = time.monotonic()

    @property
    def stopped(self) -> str | None:
        """Why the run ends early, once it does."""
        return self._recorder.stopped

    @property
    def may_have_trained(self) -> bool:
        """Whether clients have begun the next round, as far as a change of its settings is concerned."""
        return self._round_began is not None or self._may_be_repeating

    def standardize(self, total: Moments, clients: int) -> None:
        """Complete the schema with the clients' statistics, and store it in the header."""
        schema = standardized(self.schema, self.plan.bundle.signature, total)
        self.journal.start(self._header(schema))
        self.schema = schema
        self._recorder.preprocess_test(schema)
        log.info("standardizing by the statistics of %d clients", clients)

    def standardize_privately(self, sums: Array, clients: int) -> None:
        """The same from the clients' bounded sums, with the server's noise unless they have added theirs."""
        terms, mechanism, statistics = (
            self.plan.moments,
            self.plan.mechanism,
            self.plan.experiment.privacy.statistics,
        )
        assert terms and mechanism and statistics
        self.standardize(
            estimated(sums, clients, terms, statistics.noise_multiplier or 0, mechanism.noise), clients
        )

    def recover(self, now: float) -> list[Effect]:
        """The effects that finish a round which an earlier process committed but did not record."""
        unrecorded = self.journal.committed > self.journal.recorded
        return self.coordinator.handle(Committed(now)) if unrecorded else []

    @property
    def is_detour_due(self) -> bool:
        """Whether the next round does not train, so that its driver must send `detour`'s event."""
        coordinator = self.coordinator
        is_next = self.plan.course.is_detour(coordinator.checkpoint.round + 1)
        return is_next and coordinator.state is RoundState.TRAINING

    def detour(self) -> Skip:
        return self.plan.course.detour(
            self.journal.folder, self.coordinator.checkpoint, self.journal.fixed_cohort()
        )

    def steer(self, entry: Steering) -> None:
        """Make an operator's changes part of the run, durably. Raises InputError if they are unsound."""
        self.plan.course.add(entry.changes)
        self.journal.note_steering(entry, self._header(self.schema).experiment)

    def write(self, effects: list[Effect], clock: Callable[[], float]) -> list[Effect]:
        """Carry out each Commit and Record, with those that follow from them. Returns the other effects."""
        others: list[Effect] = []
        for effect in effects:
            match effect:
                case Commit(checkpoint):
                    self.journal.commit(checkpoint)
                    others += self.write(self.coordinator.handle(Committed(clock())), clock)
                case Record():
                    self.on_record(self._recorder.record(effect))
                    self._round_began, self._idle_since = None, time.monotonic()
                    self._may_be_repeating = False
                    if self._recorder.stopped:
                        self.coordinator.handle(Stop())
                case Unanswered(task, reason):
                    log.warning("round %d has no scores from the clients: %s", task.round, reason)
                case _:
                    others.append(effect)
        return others

    def note_assignment(self, assignment: Assign) -> None:
        """Call this before real clients get a task: one that draws noise must be on record first."""
        if assignment.task.kind == "train":
            self.start_stopwatch()
        # The features' sums bind the run as round 1 does: a fresh start would release them again.
        if assignment.task.draws_noise or assignment.task.moments:
            self.journal.note_asked(max(1, assignment.task.round))

    def start_stopwatch(self) -> None:
        """Start timing the round, unless that has begun. Its `seconds` leave out the wait for clients."""
        self._round_began = self._round_began or time.monotonic()

    @contextmanager
    def noting_divergence(self) -> Iterator[None]:
        """Record in the header why training diverged, if it does, so that a report can say so."""
        try:
            yield
        except DivergedError as error:
            self.journal.note_divergence(str(error))
            raise

    def _round_seconds(self) -> float:
        return round(time.monotonic() - (self._round_began or self._idle_since), 6)

    def _header(self, schema: Schema) -> RunHeader:
        plan = self.plan
        settings = plan.experiment.to_dict()
        settings |= {"rounds": self.rounds, "changes": msgspec.to_builtins(list(plan.course.changes))}
        if plan.hooks.strategy:
            personal = settings["strategy"]["personal"]
            settings["strategy"] = {"name": plan.identity["strategy.name"], "personal": personal}
        installed = {
            dist.name: dist.version for name in _LIBRARIES for dist in metadata.distributions(name=name)
        }
        return RunHeader(
            id=plan.run_id,
            driver=plan.driver.name,
            experiment=settings,
            identity=dict(plan.identity),
            versions={"python": platform.python_version()}
            | installed
            | plan.driver.versions(plan.hooks.compute),
            schema=schema.portable(),
        )
