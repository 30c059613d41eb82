"""Writes one source out as a file or a folder for each client."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedort.config.settings import DataSettings, Partition, Schema
from fedort.config.user_code import is_reference
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.file_names import as_file_name
from fedort.core.files import PARTIAL
from fedort.core.system import system
from fedort.data.examples import Examples
from fedort.data.formats.folders import holds_clients
from fedort.data.partition.schemes import BY_LABEL, as_classes
from fedort.data.partition.shares import deal
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.labels import in_order, key_of, number_of
from fedort.data.sources import read, read_test


@dataclass(frozen=True)
class PartitionSummary:
    """How many examples each client was given, in all and by class."""

    classes: list[str]  # none, unless the examples have one each
    sizes: dict[str, int]
    counts: dict[str, list[int]]  # each client's examples of each class


def write_shares(settings: DataSettings, seed: int, folder: Path) -> PartitionSummary:
    """Write each client's share, split as in a simulation. This needs no model, and preprocesses nothing."""
    if settings.train is None or is_reference(settings.train) or holds_clients(Path(settings.train)):
        raise InputError("data.train must name one file, or one folder of pictures or arrays, to split")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it exists and is not an empty folder; name another, or remove it")
    examples = read(settings.train, "train", settings.root, text_format=settings.text_format)
    schema = replace(settings.schema, window=None)
    if settings.window and not settings.partition.column:
        raise InputError(
            "with data.window, only a split by a column keeps each series whole; set data.partition"
        )
    # Only the rows to drop depend on the test data, whose columns a simulation would take.
    test = read_test(settings) if schema.missing == "drop" else None
    schema = infer(schema, (), [examples], test)
    count = examples.count(schema)
    classes, numbers = _classes(examples, schema, settings.partition)
    strata = numbers
    if numbers is None and (labels := examples.labels(schema, ())):
        values = np.array([number_of(name) for name in labels.names], float)[labels.codes]
        strata = as_classes(values, settings.partition)
    shares = deal(examples, schema, settings, count, strata, seed)

    made = [path for path in (folder, *folder.parents) if not path.exists()]
    staged = folder / f".shares{PARTIAL}"
    try:
        staged.mkdir(parents=True)
        examples.save({staged / as_file_name(client): rows for client, rows in shares.items()}, schema)
    except BaseException:
        shutil.rmtree(made[-1] if made else staged, ignore_errors=True)
        raise
    for path in list(staged.iterdir()):
        system.rename(path, folder / path.name)
    staged.rmdir()
    counts: dict[str, list[int]] = {
        client: [] if numbers is None else np.bincount(numbers[rows], minlength=len(classes)).tolist()
        for client, rows in shares.items()
    }
    return PartitionSummary(classes, {client: len(rows) for client, rows in shares.items()}, counts)


def _classes(examples: Examples, schema: Schema, partition: Partition) -> tuple[list[str], Array | None]:
    """The class names and each row's class number, or neither for a regression target.

    There is no model to ask, so numbers count as a quantity if some are fractions or if few of them repeat.
    """
    labels = examples.labels(schema, ())
    if labels is None:
        return [], None
    numbers = [number_of(name) for name in labels.names if name]
    is_needed = partition.kind in BY_LABEL and not partition.bins
    varied = None not in numbers and len(numbers) > max(20, len(labels.codes) / (2 if is_needed else 5))
    if not schema.classes and (
        varied or partition.bins or any(isinstance(number, float) for number in numbers)
    ):
        return [], None
    classes = [str(name) for name in schema.classes or ()]
    if classes and all(at is None for at in labels.find(classes)):
        return classes, labels.require(labels.find(range(len(classes))), "is not one of data.classes")
    classes = classes or in_order({key_of(name): name for name in labels.names if name}.values())
    return classes, labels.require(labels.find(classes), "is not one of data.classes")
