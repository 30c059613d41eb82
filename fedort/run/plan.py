"""Plans a run: checks the experiment, prepares the model, and settles everything that will not change."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from msgspec import structs

from fedort.algorithms.algorithm import Algorithm, is_built_in
from fedort.config.experiment import Experiment
from fedort.config.settings import DataSettings, ModelSettings, Schema, StrategySettings
from fedort.config.validation import flatten, plain
from fedort.coordinator.tasks import make_task
from fedort.core.errors import InputError
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.partition.training_data import TrainingData, sized
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.private_statistics import noisy_moments
from fedort.data.schema.sizing import from_columns
from fedort.data.sources import read_test
from fedort.data.text.tokenizer import load_tokenizer, packed
from fedort.engine.compute import DEFAULT, Compute
from fedort.engine.dp_sgd.learner import check_private_training
from fedort.preparation.given import GivenModel
from fedort.preparation.prepare import build_bundle
from fedort.privacy.mechanism import Mechanism, make_mechanism
from fedort.rounds.messages import Checkpoint, NoisyMoments, Task, TaskKind
from fedort.rounds.personal import ParameterSplit, personal_names
from fedort.run.algorithm import trace_algorithm, with_parts
from fedort.run.budget import noise_identity, resolve_noise
from fedort.run.callbacks import Callback, Callbacks, OnRound
from fedort.run.course import Course, with_recorded_changes
from fedort.run.driver import Clients, Driver
from fedort.run.identity import (
    INFERRED,
    as_first_started,
    check_resumable,
    describe,
    identity_of,
    resolve_defaults,
)
from fedort.run.judging import Judging, check_stopping, plan_judging
from fedort.store.bundle import Bundle
from fedort.store.journal import Journal
from fedort.store.run import BUNDLE, read_bundle
from fedort.strategies import Strategy, protection, soundness
from fedort.strategies.channels import Channels, traced_local
from fedort.strategies.named import make_strategy

C = TypeVar("C", bound=Clients)


@dataclass(frozen=True)
class Hooks:
    """What a program passes beside the experiment."""

    strategy: Strategy | Algorithm | None = None
    callbacks: Iterable[Callback] = ()
    on_round: OnRound | None = None
    compute: Compute = DEFAULT
    eager: bool = False
    model: GivenModel = field(default_factory=GivenModel, kw_only=True)
    test: Examples | None = field(default=None, kw_only=True)  # in place of data.test's


@dataclass(frozen=True)
class Plan:
    """Everything about a run that is settled before its first round."""

    run_id: str
    driver: Driver
    hooks: Hooks
    experiment: Experiment  # resolved: with its defaults, sizes and noise multiplier
    identity: Mapping[str, Any]  # whatever decides the result
    bundle: Bundle  # in the run's folder, where the writer puts a new one
    schema: Schema  # it may still await the clients' statistics
    test: Dataset | None  # not preprocessed yet
    course: Course
    channels: Channels
    mechanism: Mechanism | None
    callbacks: Callbacks
    judging: Judging
    moments: NoisyMoments | None  # how the features are measured, if that is under differential privacy

    @cached_property
    def manifest_digest(self) -> str:
        return self.bundle.manifest.digest

    def task(self, last: Checkpoint, kind: TaskKind, round_number: int, attempt: int = 0) -> Task:
        """The task that a client is sent in this run."""
        experiment = self.course.experiment(round_number)
        task = make_task(experiment, self.channels, self.mechanism, last, kind, round_number, attempt)
        if kind == "measure":  # with DP-SGD's terms, so that a site can tell whether it can afford the run
            task = structs.replace(task, moments=self.moments, dp_sgd=self.task(last, "train", 1).dp_sgd)
        return self.driver.amend_task(task, experiment)


def checked_strategy(
    experiment: Experiment, driver: Driver, given: Strategy | Algorithm | None = None
) -> Strategy:
    """The strategy, after every check that needs neither the model nor the data."""
    strategy = make_strategy(experiment.strategy) if given is None else given
    strategy = Strategy(algorithm=strategy) if isinstance(strategy, Algorithm) else strategy
    soundness.check(strategy, experiment)
    driver.check(strategy, experiment)
    return strategy


def make_plan(
    experiment: Experiment,
    journal: Journal,
    driver: Driver,
    hooks: Hooks,
    load_clients: Callable[[Experiment, Bundle, Examples | None], C],
    training: TrainingData | None = None,
) -> tuple[Plan, C]:
    """Plan a new run, or the rest of the one in `journal`. Nothing is written but a staged bundle.

    `load_clients` is called with the prepared model and the test examples, once the quick checks have passed.
    A simulator gives its `training` data, to which a built-in model may be sized.
    """
    if hooks.eager and experiment.local.micro_batch_size:
        raise InputError("--eager takes each batch whole; unset local.micro_batch_size to debug")
    if hooks.eager and experiment.privacy.unit == "example":
        raise InputError('--eager has no DP-SGD; debug the algorithm with --set "privacy={}"')
    if hooks.strategy is not None:
        _check_not_overruled(experiment.strategy)
    experiment = with_recorded_changes(resolve_defaults(experiment, journal), journal)
    strategy = checked_strategy(experiment, driver, hooks.strategy)
    callbacks = Callbacks(experiment.callbacks, hooks.callbacks)
    if not hooks.callbacks:
        check_stopping(experiment)

    examples = hooks.test or read_test(experiment.data)
    if journal.settled:
        experiment = as_first_started(experiment, journal.settled)
        experiment = experiment if training or examples else from_columns(experiment)
    else:
        experiment = sized(
            experiment, training or TrainingData(experiment.data), examples, training is not None
        )
    with hooks.model.on_disk(experiment.model) as model:
        bundle = _prepare(experiment, model, journal, hooks.compute)
        identity = identity_of(experiment, driver) | hooks.model.identity(model, bundle, journal)
    if hooks.strategy:
        identity["strategy.name"] = describe(strategy)
    check_resumable(journal, driver, experiment.rounds, identity, whole=False)
    split = ParameterSplit(bundle.manifest, personal_names(bundle.manifest, experiment.strategy.personal))
    protection.check_statistics(experiment, split)
    program = None
    if algorithm := strategy.algorithm:
        traced = trace_algorithm(
            algorithm, strategy.server_rule, traced_local(experiment), bundle, split, hooks.eager
        )
        soundness.check_program(strategy, traced.program)
        if not is_built_in(algorithm):
            identity["the traced algorithm"] = f"sha256:{traced.program.fingerprint}"
        program = with_parts(traced, bundle)
    channels = Channels(strategy, split, experiment, program)
    if experiment.privacy.unit == "example":
        check_private_training(bundle, channels.program)

    data, has_callbacks = experiment.data, bool(experiment.callbacks or hooks.callbacks)
    judging = plan_judging(experiment, bundle.index.prediction, has_callbacks)
    bundle.check_schema(data.schema)
    clients = load_clients(experiment, bundle, examples)
    schema = clients.schema or infer(data.schema, bundle.signature, _text_here(data, examples), examples)
    test = gather(examples, schema, bundle.signature, HOST_BYTES) if examples else None
    sizes = _sizes(experiment, clients)
    experiment = resolve_noise(experiment.override(sizes), journal)
    identity |= _data_identity(experiment, schema, test, clients) | sizes | noise_identity(experiment)
    check_resumable(journal, driver, experiment.rounds, identity, whole=True)

    driver.check(strategy, experiment)  # again, now that the cohort's size is known
    header = journal.header
    # A run from before some key existed has another identity, and must keep its statistics all the same.
    if header and (journal.settled or header.identity == identity):
        schema = structs.replace(header.schema, tokenizer=schema.tokenizer)
    plan = Plan(
        run_id=header.id if header else secrets.token_hex(16),
        driver=driver,
        hooks=hooks,
        experiment=experiment,
        identity=identity,
        bundle=replace(bundle, folder=journal.folder / BUNDLE),
        schema=schema,
        test=test,
        course=Course(experiment, strategy, driver.check),
        channels=channels,
        mechanism=make_mechanism(experiment, driver.noise(experiment.seed)),
        callbacks=callbacks,
        judging=judging,
        moments=noisy_moments(experiment.privacy, schema, bundle.signature),
    )
    return plan, clients


def _prepare(experiment: Experiment, model: ModelSettings, journal: Journal, compute: Compute) -> Bundle:
    if journal.settled:
        bundle = read_bundle(journal.folder).verify()
    else:
        bundle = build_bundle(model, experiment.seed, journal.staged_bundle)
        if experiment.data.tokenizer:
            bundle = bundle.with_tokenizer(packed(experiment.data.tokenizer))
    bundle.check_engine(compute.engine)
    bundle.check_batch(experiment.local.batch_size, "local.batch_size")
    if piece_size := experiment.local.micro_batch_size:
        bundle.check_batch(piece_size, "local.micro_batch_size")
        if bundle.index.couples_examples:
            raise InputError(
                "local.micro_batch_size would change this loss, which compares a batch's examples"
            )
    return bundle


def _text_here(data: DataSettings, test: Examples | None) -> list[Examples]:
    """A server without test data finds the text's columns in `data.train`, if that is on its machine."""
    training = TrainingData(data)
    return (
        training.examples()
        if data.tokenizer and not test and training.is_here and not training.is_function
        else []
    )


def _sizes(experiment: Experiment, clients: Clients) -> dict[str, int | None]:
    unseen = experiment.evaluation.unseen_clients
    apart = len(set(unseen)) if isinstance(unseen, tuple) else clients.unseen if unseen else 0
    if apart is None and not experiment.round.clients:
        raise InputError(
            "a server cannot know how many clients a share in unseen_clients leaves; set round.clients"
        )
    population = clients.count and clients.count - (apart or 0)
    if population is not None and population < 1:
        raise InputError("evaluation.unseen_clients leaves no client to train")
    cohort = experiment.round.clients or population
    if cohort and population and cohort > population:
        raise InputError(
            f"round.clients is {cohort}, but data.train holds only {population} clients"
            + " that train" * bool(apart)
        )
    return {"data.clients": clients.count, "round.clients": cohort}


def _data_identity(
    experiment: Experiment, schema: Schema, test: Dataset | None, clients: Clients
) -> dict[str, Any]:
    """The part of a run's identity that is known only once the data has been read."""
    keys = flatten({"data": plain(schema)})
    return {
        **{key: value for key, value in keys.items() if ".".join(key.split(".")[:2]) in INFERRED},
        **(
            {"data.tokenizer": f"sha256:{load_tokenizer(schema.tokenizer).digest}"}
            if schema.tokenizer
            else {}
        ),
        "data.test": test and f"sha256:{test.digest()}",
        **{key: digest and f"sha256:{digest}" for key, digest in clients.digests.items()},
    }


def _check_not_overruled(settings: StrategySettings) -> None:
    for key, value in plain(settings).items():
        if value is not None and key not in ("name", "personal", "schedule"):
            raise InputError(f"strategy.{key} would have no effect on the Strategy that was passed; unset it")
