"""The clients of a simulation, and the examples that each one holds."""

import hashlib
import itertools
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from fedort.config.settings import DataSettings, Schema
from fedort.config.user_code import users_code
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.randomness import derive, permutation
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.generators import seeded
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.partition.schemes import as_classes, hold_out
from fedort.data.partition.shares import DEFAULT_CLIENTS, Numbered, deal
from fedort.data.readings import Readings, reading_count
from fedort.data.schema.infer_schema import infer, tables_of
from fedort.data.schema.labels import class_count
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.problems import all_problems
from fedort.data.schema.statistics import Moments, for_site, measure
from fedort.data.sources import Source, makes_items, read
from fedort.rounds.messages import Task

log = logging.getLogger(__name__)

_LABEL_SAMPLE = 100  # clients
_VIRTUAL_SAMPLE = 1000  # clients whose statistics stand for a whole virtual population

MakeData = Callable[[int], Source]


class Population(ABC):
    """A simulation's clients and their data, which is not preprocessed until `finish` is called."""

    clients: Sequence[str]  # sorted
    digest: str
    schema: Schema
    signature: Signature
    tests: dict[str, Dataset]  # the clients' own test data, where they have any

    @abstractmethod
    def position(self, client: str) -> int:
        """A client's index in `clients`."""

    @abstractmethod
    def data_of(self, client: str) -> Dataset:
        """A client's examples."""

    @abstractmethod
    def finish(self, schema: Schema) -> None:
        """Start preprocessing the data by the final schema, which has any measured statistics."""

    def had_digest(self, digest: str) -> bool:
        """Whether this is the data of a stored run that has another digest than `self.digest`."""
        return False

    def data_for(self, client: str, task: Task) -> Dataset:
        """A client's examples for one task."""
        if task.scope == "test":
            return self.tests[client] if client in self.tests else self.data_of(client).select(slice(0))
        return self.data_of(client)

    def readings_for(self, client: str, task: Task) -> Readings:
        """The same as arrays in memory, which can be sent to another process."""
        return Readings.of([self.data_for(client, task).take(slice(None))])

    def size_of(self, client: str) -> int:
        return len(self.data_of(client))

    def classes_held(self) -> set[int] | None:
        """The classes of which some client has an example, if that is known."""
        return None

    def sample(self, most: int) -> list[str]:
        """Up to `most` clients, spread evenly through the population."""
        total = len(self.clients)
        return [
            self.clients[at]
            for at in np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()
        ]

    def measured(self) -> Sequence[str]:
        """The clients that give feature statistics: all, or of a virtual population a sample."""
        return self.sample(_VIRTUAL_SAMPLE) if isinstance(self, Virtual) else self.clients

    def statistics(self, counts: Callable[[str], bool] = bool) -> dict[str, Moments]:
        """The feature statistics of each of those that `counts`."""
        return {
            c: measure(self.data_of(c), self.schema, self.signature) for c in self.measured() if counts(c)
        }


class Stored(Population):
    """A population whose data is in files. Each client has some rows of a dataset."""

    def __init__(
        self,
        shares: dict[str, tuple[Dataset, Array | slice]],
        digest: str,
        schema: Schema,
        signature: Signature,
    ) -> None:
        self.shares, self.digest, self.schema, self.signature = shares, digest, schema, signature
        self.clients, self.tests = sorted(shares), {}
        self._positions = {client: at for at, client in enumerate(self.clients)}

    def position(self, client: str) -> int:
        return self._positions[client]

    def data_of(self, client: str) -> Dataset:
        dataset, rows = self.shares[client]
        return dataset.select(rows)

    def finish(self, schema: Schema) -> None:
        self.schema, last, signature = schema, None, self.signature
        for client, (raw, rows) in self.shares.items():
            if schema.standardize == "site":
                if raw.stream and not isinstance(rows, slice):
                    raise InputError(
                        f'{raw.source}: standardize = "site" cannot split data that is read from disk'
                    )
                raw, rows = raw.select(rows), slice(None)
            site = for_site(schema, raw, signature)
            if raw is not last:  # the clients of one file share it
                last, done = raw, preprocess(raw, schema, signature, site)
            self.shares[client] = done, rows
            if client in self.tests:
                self.tests[client] = preprocess(self.tests[client], schema, signature, site)

    def classes_held(self) -> set[int] | None:
        datasets = {id(data): data for data, _ in self.shares.values()}.values()
        if (target := class_target(self.signature)) is None or any(
            target.name not in d.arrays for d in datasets
        ):
            return None
        return {label for data in datasets for label in np.unique(data.arrays[target.name].round()).tolist()}

    def size_of(self, client: str) -> int:
        dataset, rows = self.shares[client]
        return len(dataset) if isinstance(rows, slice) else len(rows)


class Virtual(Population):
    """A population whose data a function makes from each client's number, whenever that client takes part."""

    def __init__(
        self, make: MakeData, settings: DataSettings, signature: Signature, test: Examples | None
    ) -> None:
        self._make, self.signature, self._finished = make, signature, False
        self._text_format, self.tests = settings.text_format, {}
        self.clients = Numbered(settings.clients or DEFAULT_CLIENTS)
        first = self._source(self.clients[0])
        with self._reading(first, self.clients[0]) as examples:
            self.schema = infer(settings.schema, signature, [examples], test)
        self.digest = self._digest(first, self.clients[0])

    def position(self, client: str) -> int:
        return int(client.rpartition("-")[2])

    def had_digest(self, digest: str) -> bool:
        # Release 1 left a dataset's generators as the function had seeded them.
        examples = read(self._source(self.clients[0]), text_format=self._text_format)
        return examples.gather(self.schema, self.signature).take(slice(None)).digest() == digest

    def data_of(self, client: str) -> Dataset:
        return self._read(self._source(client), client)

    def data_for(self, client: str, task: Task) -> Dataset:
        return self.readings_for(client, task).dataset()

    def readings_for(self, client: str, task: Task) -> Readings:
        source = self._source(client)
        seeds = (derive(task.seed, "reading", task.kind, task.round, client, n) for n in itertools.count())
        readings = [self._read(source, client, next(seeds))]
        count = reading_count(task.for_client(client), len(readings[0])) if makes_items(source) else 1
        readings += [self._read(source, client, next(seeds)) for _ in range(count - 1)]
        return Readings.of(readings)

    def finish(self, schema: Schema) -> None:
        self.schema, self._finished = schema, True

    def _source(self, client: str) -> Source:
        with users_code(f"data.train: making the data of {client}"):
            return self._make(self.position(client))

    @contextmanager
    def _reading(self, source: Source, client: str, seed: int | None = None) -> Iterator[Examples]:
        """Open a client's data. Within the context, a dataset's own random draws follow from the seed."""
        with ExitStack() as stack:
            if makes_items(source):
                stack.enter_context(users_code(f"data.train: reading the data of {client}"))
                stack.enter_context(seeded(source, derive(seed, client)))
            yield read(source, name=f"the data of {client}", text_format=self._text_format)

    def _read(self, source: Source, client: str, seed: int | None = None) -> Dataset:
        """Read every example once."""
        with self._reading(source, client, seed) as examples:
            data = examples.gather(self.schema, self.signature)
            if seed is not None and makes_items(source):
                # Shuffled, so that a generator which starts over in each round gives an item other draws.
                order = permutation(len(data), seed)
                data = data.take(order).select(order.argsort())
            data = data.take(slice(None))
        return preprocess(data, self.schema, self.signature) if self._finished else data

    def _digest(self, source: Source, client: str) -> str:
        """The digest of one client's data, by which a resume notices that the function has changed."""
        data = self._read(source, client)
        if (digest := data.digest()) == self.data_of(client).digest():
            return digest
        if not makes_items(source) or digest == self._read(source, client).digest():
            raise InputError(
                "data.train: the function gave client 0 other data the second time; seed it by its argument"
            )
        log.warning(
            "data.train: the dataset draws from a generator that fedort cannot seed, so this run will not "
            "repeat exactly; to have it repeat, keep the generator as an attribute of the dataset"
        )
        return hashlib.sha256(f"{len(data)} examples".encode()).hexdigest()


def class_target(signature: Signature) -> Field | None:
    """The target that gives each example one class, if there is one."""
    return next(filter(class_count, signature), None)


def label_counts(
    population: Population, signature: Signature, holdout: float = 0, seed: int = 0
) -> dict[str, list[int]]:
    """Count the training examples of each class, for a sample of the clients."""
    if (target := class_target(signature)) is None:
        return {}
    counts, classes = {}, (target.high or 0) + 1
    for client in population.sample(_LABEL_SAMPLE):
        labels = (
            hold_out(population.data_of(client), holdout, seed, client)[0]
            .arrays[target.name]
            .round()
            .astype(np.int64)
        )
        known = labels[(labels >= 0) & (labels < classes)]
        counts[client] = np.bincount(known, minlength=classes).tolist()
    return counts


def split(
    examples: Examples, settings: DataSettings, signature: Signature, seed: int, test: Examples | None
) -> Population:
    """The clients among which data.partition divides one data set."""
    schema = infer(settings.schema, signature, [examples], test, settings.partition.column)
    data, target = gather(examples, schema, signature, HOST_BYTES), class_target(signature)
    classes = data.arrays[target.name].ravel() if target else _strata(data, signature, settings)
    shares, digest = deal(examples, schema, settings, len(data), classes, seed), data.digest()
    if settings.partition.kind == "column" or examples.owner:
        owners = [
            (client, hashlib.sha256(rows.astype("<i8").data).digest()) for client, rows in shares.items()
        ]
        digest = hashlib.sha256(repr((digest, owners)).encode()).hexdigest()
    return Stored({client: (data, rows) for client, rows in shares.items()}, digest, schema, signature)


def _strata(data: Dataset, signature: Signature, settings: DataSettings) -> Array | None:
    """What stands for the classes of a target that is a quantity. Of several values, the first decides."""
    targets = [
        f for f in signature if f.target and f.high is None and len(f.shape) < 2 and f.name in data.arrays
    ]
    return (
        as_classes(data.arrays[targets[0].name].reshape(len(data), -1)[:, 0], settings.partition)
        if targets
        else None
    )


def from_sites(
    sites: dict[str, Examples], settings: DataSettings, signature: Signature, test: Examples | None
) -> Population:
    """The clients that have these examples. `sites` is emptied, which frees them one by one."""
    schema = infer(settings.schema, signature, list(sites.values()), test)
    shares: dict[str, tuple[Dataset, Array | slice]] = {}
    room = HOST_BYTES
    for client in list(sites):
        with all_problems(tables_of(sites.values()), schema, signature):
            data = gather(sites[client], schema, signature, room)
        del sites[client]
        room -= sum(array.nbytes for array in data.arrays.values())
        shares[client] = data, slice(None)
    digests = [(client, data.digest()) for client, (data, _) in shares.items()]
    return Stored(shares, hashlib.sha256(repr(digests).encode()).hexdigest(), schema, signature)
