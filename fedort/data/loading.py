"""Loads a source as a Dataset, in three steps: read, gather and preprocess."""

import logging

from fedort.config.settings import DETECTED, PLAIN, Schema, TextFormat
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.statistics import for_site, measure, standardized
from fedort.data.sources import Source, Split, read

log = logging.getLogger(__name__)

# Pictures and mapped arrays are held in memory up to these sizes, and are otherwise read for each batch.
DEVICE_BYTES = 32 * 2**20
HOST_BYTES = 2**30


def gather(examples: Examples, schema: Schema, signature: Signature, budget: float) -> Dataset:
    """Gather the model's arrays before preprocessing, and log what was left out."""
    data = examples.gather(schema, signature).cached(budget)
    for note in examples.notes(schema, signature):
        log.info("note: %s: %s", examples.source, note)
    return data


def load(
    source: Source,
    signature: Signature,
    split: Split = "train",
    root: str | None = None,
    schema: Schema = PLAIN,
    budget: float = DEVICE_BYTES,
    text_format: TextFormat = DETECTED,
) -> Dataset:
    """Read, gather and preprocess a source whose schema is complete."""
    examples = read(source, split, root, text_format=text_format)
    return preprocess(examples.gather(schema, signature).cached(budget), schema, signature)


class Loader:
    """Loads data for a standalone Trainer, and completes the schema from the first data that it is given."""

    def __init__(self, schema: Schema, signature: Signature) -> None:
        self._given, self._signature = schema, signature
        self._schema: Schema | None = None

    @property
    def schema(self) -> Schema:
        return self._schema or (PLAIN if self._given.awaits_statistics else self._given)

    def load(self, source: Source, split: Split = "train") -> Dataset:
        examples, signature = read(source, split), self._signature
        schema = self._schema or infer(self._given, signature, [examples], None)
        data = gather(examples, schema, signature, DEVICE_BYTES)
        if schema.awaits_statistics:
            schema = standardized(schema, signature, measure(data, schema, signature))
        self._schema = for_site(schema, data, signature)
        return preprocess(data, self._schema, signature)
