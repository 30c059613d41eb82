"""A run's training data, from wherever the experiment or the program has it."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path

from fedort.config.experiment import PASSED, Experiment
from fedort.config.settings import BUILTIN_DATA, DataSettings
from fedort.config.user_code import is_reference, resolve, users_code
from fedort.core.errors import InputError, suggestion
from fedort.core.signature import Signature
from fedort.core.waiting import result_of
from fedort.data.examples import Examples
from fedort.data.formats.folders import holds_clients
from fedort.data.given import GivenData
from fedort.data.loading import gather
from fedort.data.partition.population import MakeData, Population, Virtual, from_sites, split
from fedort.data.schema.sizing import from_columns, needs_data, size_model, with_classes
from fedort.data.sources import read, read_sites


class TrainingData:
    """One file to split, a folder of clients, a function, or data that was `given` in Python.

    Files are read once, on a background thread if `read_ahead` is called.
    """

    def __init__(self, settings: DataSettings, given: MakeData | GivenData | None = None) -> None:
        self._settings, self._given, self._source = settings, given, settings.train or ""
        self._reading: Future[dict[str, Examples] | Examples] | None = None

    @property
    def is_function(self) -> bool:
        return not isinstance(self._given, GivenData) and (
            self._given is not None or is_reference(self._source)
        )

    @property
    def is_here(self) -> bool:
        """Whether it is on this machine. A server's experiment may name files that only a simulation has."""
        is_file = self._source not in ("", PASSED) and Path(self._source).exists()
        return self._given is not None or self._source in BUILTIN_DATA or is_file

    def read_ahead(self) -> None:
        if self._given is None and not self.is_function and self._reading is None:
            self._reading = outcome = Future[dict[str, Examples] | Examples]()
            threading.Thread(target=self._read, args=(outcome,), name="fedort-reader", daemon=True).start()

    def examples(self) -> list[Examples]:
        """All of it, or of a function's clients the first."""
        if self.is_function:
            with users_code("data.train: making the data of client 0"):
                source = self._function()(0)
            return [read(source, name="the data of client 0", text_format=self._settings.text_format)]
        opened = self._given.examples if isinstance(self._given, GivenData) else self._opened()
        return list(opened.values()) if isinstance(opened, Mapping) else [opened]

    def population(
        self, settings: DataSettings, signature: Signature, seed: int, test: Examples | None
    ) -> Population:
        """The clients, with their own test data. The files' text is freed."""
        population = self._population(settings, signature, seed, test)
        if settings.site_test:
            if self.is_function or not holds_clients(Path(settings.site_test)):
                raise InputError(
                    f"{settings.site_test}: data.site_test names a folder with a file for each client "
                    "of data.train"
                )
            for client, own in read_sites(Path(settings.site_test), settings.text_format, "test").items():
                if client not in population.clients:
                    hint = suggestion(client, population.clients[:1000])
                    raise InputError(f"{own.source}: data.train has no client {client}; {hint}")
                population.tests[client] = gather(own, population.schema, signature, float("inf"))
        return population

    def _population(
        self, settings: DataSettings, signature: Signature, seed: int, test: Examples | None
    ) -> Population:
        if isinstance(self._given, GivenData):
            return self._given.population(settings, signature, seed, test)
        opened, self._reading = None if self.is_function else self._opened(), None
        if isinstance(opened, Examples):
            return split(opened, settings, signature, seed, test)
        if settings.partition.kind != "iid":
            what = "a folder holds" if opened else "a function makes"
            raise InputError(f"data.partition splits one file, and here {what} each client's data; remove it")
        if opened is None:
            return Virtual(self._function(), settings, signature, test)
        if settings.clients not in (None, len(opened)):
            raise InputError(
                f"{settings.train}: the folder holds {len(opened)} clients, but data.clients is "
                f"{settings.clients}"
            )
        return from_sites(opened, settings, signature, test)

    def _function(self) -> MakeData:
        make = self._given or resolve(self._source, "data.train")
        if not callable(make):
            raise InputError(f"data.train must be a function of a client's number, not {type(make).__name__}")
        return make

    def _opened(self) -> dict[str, Examples] | Examples:
        self.read_ahead()
        assert self._reading
        return result_of(self._reading)

    def _read(self, outcome: "Future[dict[str, Examples] | Examples]") -> None:
        source, settings = self._source, self._settings
        try:
            if source not in BUILTIN_DATA and holds_clients(Path(source)):
                outcome.set_result(read_sites(Path(source), settings.text_format))
            else:
                outcome.set_result(read(source, "train", settings.root, text_format=settings.text_format))
        except Exception as error:
            outcome.set_exception(error)


def sized(
    experiment: Experiment, training: TrainingData, test: Examples | None, is_simulated: bool = False
) -> Experiment:
    """The experiment with a built-in model that fits the data at hand.

    Outside a simulation, `data.train` is read only if it is here, and there is no test data to look at.
    """
    is_read = needs_data(experiment) and (is_simulated or (training.is_here and not test))
    if not (is_simulated or is_read or test):
        experiment = from_columns(experiment)
    if not needs_data(experiment):
        return experiment
    train = training.examples() if is_read else []
    experiment = size_model(experiment, train, test, is_read and training.is_function)
    return experiment if is_simulated or training.is_function else with_classes(experiment, train)
