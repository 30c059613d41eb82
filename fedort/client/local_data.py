"""A device's own data, converted to what the server's model and schema expect."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedort.client.control import Unavailable
from fedort.config.settings import Schema, TextFormat
from fedort.config.user_code import users_code
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.formats.folders import may_be_prose
from fedort.data.formats.tables.table import FormatError
from fedort.data.loading import DEVICE_BYTES, gather
from fedort.data.schema.preprocessing import preprocess
from fedort.data.schema.statistics import Moments, for_site, measure
from fedort.data.sources import Source, read
from fedort.data.summary import describe
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.store.bundle import Bundle

log = logging.getLogger(__name__)


class LocalData:
    """Reads and caches the data, and any test data.

    A function is asked for fresh data for each training task.
    """

    def __init__(
        self,
        source: Source | Callable[[], Source | None],
        text_format: TextFormat,
        test: Source | None = None,
    ) -> None:
        self._source, self._own_format, self._test = source, text_format, test
        self._text_format = text_format
        self._is_function = callable(source) and not hasattr(source, "__getitem__")
        self._gathered: tuple[Schema, Signature, Dataset] | None = None
        self._ran_dry = False
        self._ready: Dataset | None = None
        self._test_ready: Dataset | None = None
        self._site: Schema | None = None
        self._examples: list[Examples] = []
        if not self._is_function:  # so that a bad file is refused before any call to the server
            try:
                self._examples.append(self._take_examples())
            except InputError as error:
                if not (
                    isinstance(error, FormatError)
                    or (isinstance(source, str | os.PathLike) and may_be_prose(Path(source)))
                ):
                    raise
                log.info("note: unless the server's experiment says how to read it: %s", error)
        if test is not None:
            with suppress(
                InputError
                if isinstance(test, str | os.PathLike) and may_be_prose(Path(test))
                else FormatError
            ):
                read(test, "test", text_format=text_format)

    def use_format(self, stated: TextFormat) -> None:
        """Read tables as the experiment states, except where this device has said otherwise."""
        if (merged := self._own_format.over(stated)) != self._text_format:
            self._text_format, self._examples, self._gathered = merged, [], None

    def prepare(self, schema: Schema, signature: Signature) -> str:
        """Read the data for a schema. Returns a description for the log."""
        self._ready = self._test_ready = None
        if schema.awaits_statistics:
            return f"{len(self.raw(schema, signature))} examples"
        if self._is_function:
            return "a function"
        tests = "" if self._test is None else f" and {len(self.for_test(schema, signature))} to test on"
        return f"{len(self.for_task(schema, signature))} examples{tests}"

    def moments(self, schema: Schema, signature: Signature) -> Moments:
        return measure(self.raw(schema, signature), schema, signature)

    def site_schema(self, schema: Schema, signature: Signature) -> Schema:
        """The schema with this site's statistics, if it standardizes by its own."""
        if schema.standardize == "site":
            self.for_task(schema, signature)
        return self._site if self._site and schema.standardize == "site" else schema

    def for_task(self, schema: Schema, signature: Signature, fresh: bool = False) -> Dataset:
        """The preprocessed data. With `fresh`, a function is called again."""
        if fresh and self._is_function:
            self._ready = self._gathered = None
        if self._ready is None:
            self._site = for_site(schema, raw := self.raw(schema, signature), signature)
            self._ready = preprocess(raw, schema, signature, self._site)
        return self._ready

    def for_test(self, schema: Schema, signature: Signature) -> Dataset:
        """The preprocessed test data, which has no examples if none was given."""
        if self._test is None:
            return self.for_task(schema, signature).select(slice(0))
        if self._test_ready is None:
            raw = gather(
                read(self._test, "test", text_format=self._text_format), schema, signature, DEVICE_BYTES
            )
            self._test_ready = preprocess(raw, schema, signature, self.site_schema(schema, signature))
        return self._test_ready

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
        if self._test is not None:
            own = read(self._test, "test", text_format=self._text_format)
            report += "\n" + describe(own, own.gather(schema, signature), schema.provisional(), signature)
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

    def raw(self, schema: Schema, signature: Signature) -> Dataset:
        """The data before any preprocessing."""
        unmeasured = schema.unmeasured()
        if self._gathered is None or self._gathered[:2] != (unmeasured, signature):
            data = gather(self._take_examples(), schema, signature, DEVICE_BYTES)
            if data.stream and data.stream.repeatable:
                for _ in data.chunks():  # a broken picture should not first show in the middle of a round
                    pass
            self._gathered = unmeasured, signature, data
        return self._gathered[2]
