"""The interface that every data format implements."""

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
    """A source of data that has been opened, but not yet matched to a model."""

    source: str  # for messages
    form: str  # how they are stored, in words
    keeps_order = True  # whether `save` keeps the rows' order
    owner: str | None = None  # the column that names each example's client, if the format has one

    @abstractmethod
    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        """Convert the examples to the model's arrays, without the schema's preprocessing."""

    @abstractmethod
    def labels(self, schema: Schema, signature: Signature) -> Labels | None:
        """Each example's label as it is written, or None unless each has exactly one."""

    def peek(self, schema: Schema) -> tuple[tuple[int, ...], Array] | None:
        """The shape of an input and all the targets, if those are arrays that need no model to be read."""
        return None

    def count(self, schema: Schema) -> int:
        """The number of examples, without any that the schema drops."""
        raise InputError(f"{self.source}: only data in files can be split")

    def column(self, name: str, schema: Schema) -> Labels:
        """Each example's value in a named column or array, such as the site that it came from."""
        raise InputError(f"{self.source}: no column named {name}; only tables and arrays have columns")

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        """Write some rows to each path, with a suffix of the format's choosing."""
        raise InputError(f"{self.source}: only data in files can be split")

    def notes(self, schema: Schema, signature: Signature) -> list[str]:
        """Notices for the user about what was left out or filled in."""
        return []


def raw_input(schema: Schema, signature: Signature) -> str | None:
    """The name of the input that the schema preprocesses, if it does."""
    return signature[0].name if schema.preprocesses else None
