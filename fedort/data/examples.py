"""What every kind of data offers, before it has met a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.schema.labels import Labels


class Examples(ABC):
    source: str  # for messages
    form: str  # how they are stored, in words
    keeps_order = True  # whether `save` does

    @abstractmethod
    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        """The examples as the model's arrays. An input that the schema preprocesses is still raw."""

    @abstractmethod
    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        """Each example's label as it is written, if there is just one."""

    def count(self, schema: Schema) -> int:
        raise InputError(f"{self.source}: only data in files can be split")

    def column(self, name: str, schema: Schema) -> Labels:
        """Something else that is known of each example, such as where it came from."""
        raise InputError(f"{self.source}: no column named {name}; only tables and arrays have columns")

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        """Write some rows to each path, with a suffix of the format's choosing."""
        raise InputError(f"{self.source}: only data in files can be split")

    def notes(self, schema: Schema, signature: Signature) -> list[str]:
        """What was left out or filled in."""
        return []


def raw_input(schema: Schema, signature: Signature) -> str | None:
    return signature[0].name if schema.preprocesses else None
