"""A device's own data, converted to what the server's model and schema expect."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from fedort.client.control import Unavailable
from fedort.config.settings import Schema, TextFormat
from fedort.config.user_code import users_code
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.loading import DEVICE_BYTES, gather
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.statistics import measure
from fedort.data.sources import Source, read
from fedort.data.summary import describe
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.store.bundle import Bundle
from fedort.wire import federation_pb2 as pb


class LocalData:
    """Reads and caches the data. A function is asked for fresh data once for each training task."""

    def __init__(self, source: Source | Callable[[], Source | None], text_format: TextFormat) -> None:
        self._source, self._text_format = source, text_format
        self._is_function = callable(source) and not hasattr(source, "__getitem__")
        self._gathered: tuple[Schema, Signature, Dataset] | None = None
        self._ran_dry = False
        self._ready: Dataset | None = None
        self._examples: list[Examples] = []
        if not self._is_function:  # so that a bad file is refused before any call to the server
            self._examples.append(self._take_examples())

    def prepare(self, schema: Schema, signature: Signature) -> tuple[str, pb.Statistics | None]:
        """Read the data for a schema. Returns a description for the log, and any statistics to send."""
        self._ready = None
        if not schema.awaits_statistics:
            holding = (
                "a function" if self._is_function else f"{len(self.for_task(schema, signature))} examples"
            )
            return holding, None
        data = self._raw(schema, signature)
        moments = measure(data, schema, signature)
        sums = pb.Statistics(counts=moments.counts, sums=moments.sums, squares=moments.squares)
        return f"{len(data)} examples", sums

    def for_task(self, schema: Schema, signature: Signature, fresh: bool = False) -> Dataset:
        """The preprocessed data. With `fresh`, a function is called again."""
        if fresh and self._is_function:
            self._ready = self._gathered = None
        if self._ready is None:
            self._ready = preprocess(self._raw(schema, signature), schema, signature)
        return self._ready

    def has_data(self) -> bool:
        """Whether there is data. A function that last gave none is asked again, and its answer kept."""
        if self._ran_dry:
            with suppress(Unavailable):
                self._examples.append(self._take_examples())
        return not self._ran_dry

    def check(self, schema: Schema, bundle: Bundle) -> str:
        """Test the data against the model, and return a report of what was read."""
        examples, signature = self._take_examples(), bundle.signature
        data = examples.gather(schema, signature)
        report = describe(examples, data, schema, signature)
        # Free sizes can only be judged by running the model, for which any weights will do.
        sample = preprocess(data.take(slice(2)), schema.provisional(), signature)
        Evaluator(bundle, Compute()).score(np.zeros(bundle.manifest.size, np.float32), sample)
        return report

    def _take_examples(self) -> Examples:
        """Read the examples without keeping them, since a table's text is larger than its numbers."""
        if self._examples:
            return self._examples.pop()
        source: Any = self._source
        if self._is_function:
            with users_code("the client's data function"):
                source = source()
            self._ran_dry = source is None
            if self._ran_dry:
                raise Unavailable("the client's data function has no data just now")
        return read(source, text_format=self._text_format)

    def _raw(self, schema: Schema, signature: Signature) -> Dataset:
        unmeasured = schema.unmeasured()
        if self._gathered is None or self._gathered[:2] != (unmeasured, signature):
            data = gather(self._take_examples(), schema, signature, DEVICE_BYTES)
            if data.stream and data.stream.repeatable:
                for _ in data.chunks():  # a broken picture should not first show in the middle of a round
                    pass
            self._gathered = unmeasured, signature, data
        return self._gathered[2]
