"""The clients of a simulation, and the examples that each one holds."""

import hashlib
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from queue import SimpleQueue

import numpy as np

from fedort.config.settings import BUILTIN_DATA, DataSettings, Schema
from fedort.config.user_code import is_reference, resolve, users_code
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.randomness import derive, permutation
from fedort.core.signature import Field, Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.formats.folders import client_files, holds_clients
from fedort.data.generators import seeded
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.partition.shares import DEFAULT_CLIENTS, Numbered, deal
from fedort.data.readings import Readings, reading_count
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.labels import class_count
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.statistics import Moments, measure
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
        return self.data_of(client)

    def readings_for(self, client: str, task: Task) -> Readings:
        """The same as arrays in memory, which can be sent to another process."""
        return Readings.of([self.data_of(client).take(slice(None))])

    def size_of(self, client: str) -> int:
        return len(self.data_of(client))

    def sample(self, most: int) -> list[str]:
        """Up to `most` clients, spread evenly through the population."""
        total = len(self.clients)
        return [
            self.clients[at]
            for at in np.linspace(0, total - 1, min(total, most)).round().astype(int).tolist()
        ]

    def statistics(self) -> dict[str, Moments]:
        """Each client's feature statistics. For a virtual population, those of a sample."""
        clients = self.sample(_VIRTUAL_SAMPLE) if isinstance(self, Virtual) else self.clients
        return {client: measure(self.data_of(client), self.schema, self.signature) for client in clients}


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
        self.clients = sorted(shares)
        self._positions = {client: at for at, client in enumerate(self.clients)}

    def position(self, client: str) -> int:
        return self._positions[client]

    def data_of(self, client: str) -> Dataset:
        dataset, rows = self.shares[client]
        return dataset.select(rows)

    def finish(self, schema: Schema) -> None:
        self.schema, last = schema, None
        for client, (raw, rows) in self.shares.items():
            if raw is not last:  # the clients of one file share it
                last, done = raw, preprocess(raw, schema, self.signature)
            self.shares[client] = done, rows

    def size_of(self, client: str) -> int:
        dataset, rows = self.shares[client]
        return len(dataset) if isinstance(rows, slice) else len(rows)


class Virtual(Population):
    """A population whose data a function makes from each client's number, whenever that client takes part."""

    def __init__(
        self, make: MakeData, settings: DataSettings, signature: Signature, test: Examples | None
    ) -> None:
        self._make, self.signature, self._finished = make, signature, False
        self._text_format = settings.text_format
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


class ReadAhead:
    """Reads the training file on a background thread, while the model is being prepared."""

    def __init__(self, settings: DataSettings) -> None:
        self._outcome = SimpleQueue[Examples | Exception]()
        threading.Thread(target=self._read, args=(settings,), name="fedort-reader", daemon=True).start()

    def take(self) -> Examples:
        """Wait for the examples, or raise the error that reading them gave."""
        if isinstance(outcome := self._outcome.get(), Exception):
            raise outcome
        return outcome

    def _read(self, settings: DataSettings) -> None:
        try:
            if _is_one_file(source := settings.train or ""):
                self._outcome.put(read(source, "train", settings.root, text_format=settings.text_format))
        except Exception as error:
            self._outcome.put(error)


def load_population(
    settings: DataSettings,
    signature: Signature,
    seed: int,
    make: MakeData | None = None,
    test: Examples | None = None,
    ahead: ReadAhead | None = None,
) -> Population:
    """Make a simulation's clients from one file to split, a folder of clients, or a function."""
    source = settings.train or ""
    if make is None and is_reference(source):
        make = resolve(source, "data.train")
    if make is None and _is_one_file(source):
        return split((ahead or ReadAhead(settings)).take(), settings, signature, seed, test)
    if settings.partition.kind != "iid":
        what = "a function makes" if make else "a folder holds"
        raise InputError(f"data.partition splits one file, and here {what} each client's data; remove it")
    if make is None:
        return _from_folder(settings, signature, test)
    if not callable(make):
        raise InputError(f"data.train must be a function of a client's number, not {type(make).__name__}")
    return Virtual(make, settings, signature, test)


def class_target(signature: Signature) -> Field | None:
    """The target that gives each example one class, if there is one."""
    return next(filter(class_count, signature), None)


def label_counts(population: Population, signature: Signature) -> dict[str, list[int]]:
    """Count the examples of each class, for a sample of the clients."""
    if (target := class_target(signature)) is None:
        return {}
    counts, classes = {}, (target.high or 0) + 1
    for client in population.sample(_LABEL_SAMPLE):
        labels = population.data_of(client).arrays[target.name].round().astype(np.int64)
        known = labels[(labels >= 0) & (labels < classes)]
        counts[client] = np.bincount(known, minlength=classes).tolist()
    return counts


def _is_one_file(source: str) -> bool:
    return source in BUILTIN_DATA or not (is_reference(source) or holds_clients(Path(source)))


def split(
    examples: Examples, settings: DataSettings, signature: Signature, seed: int, test: Examples | None
) -> Population:
    """The clients among which data.partition divides one data set."""
    schema = infer(settings.schema, signature, [examples], test, settings.partition.column)
    data, target = gather(examples, schema, signature, HOST_BYTES), class_target(signature)
    classes = data.arrays[target.name].ravel() if target else None
    shares, digest = deal(examples, schema, settings, len(data), classes, seed), data.digest()
    if settings.partition.kind == "column":
        owners = [
            (client, hashlib.sha256(rows.astype("<i8").data).digest()) for client, rows in shares.items()
        ]
        digest = hashlib.sha256(repr((digest, owners)).encode()).hexdigest()
    return Stored({client: (data, rows) for client, rows in shares.items()}, digest, schema, signature)


def _from_folder(settings: DataSettings, signature: Signature, test: Examples | None) -> Population:
    files = client_files(Path(settings.train or ""))
    if settings.clients not in (None, len(files)):
        raise InputError(
            f"{settings.train}: the folder holds {len(files)} clients, but data.clients is {settings.clients}"
        )
    sites = {client: read(path, text_format=settings.text_format) for client, path in files.items()}
    return from_sites(sites, settings, signature, test)


def from_sites(
    sites: dict[str, Examples], settings: DataSettings, signature: Signature, test: Examples | None
) -> Population:
    """The clients that have these examples. `sites` is emptied, which frees them one by one."""
    schema = infer(settings.schema, signature, list(sites.values()), test)
    shares: dict[str, tuple[Dataset, Array | slice]] = {}
    room = HOST_BYTES
    for client in list(sites):
        data = gather(sites.pop(client), schema, signature, room)
        room -= sum(array.nbytes for array in data.arrays.values())
        shares[client] = data, slice(None)
    digests = [(client, data.digest()) for client, (data, _) in shares.items()]
    return Stored(shares, hashlib.sha256(repr(digests).encode()).hexdigest(), schema, signature)
