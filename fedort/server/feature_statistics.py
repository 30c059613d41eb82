"""Gathers the devices' feature statistics, with which the schema standardizes their data."""

import msgspec
import numpy as np

from fedort.core.errors import FedortError
from fedort.data.schema.statistics import Moments, moment_count, pooled
from fedort.rounds.messages import Update
from fedort.run.writer import Writer
from fedort.server.leases import UpdateRefused
from fedort.wire import federation_pb2 as pb
from fedort.wire.protocol import json_digest

_LARGEST = 3e38  # of a value, as in an experiment


class FeatureStatistics:
    """Holds the devices' reports until the first round, and the schema that is `published` to them."""

    def __init__(self, writer: Writer, is_hidden: bool) -> None:
        self._writer, self._is_hidden = writer, is_hidden or bool(writer.plan.moments)
        self.reports: dict[str, Moments] = {}  # by client
        self._publish()

    @property
    def is_open(self) -> bool:
        return self._writer.schema.awaits_statistics

    @property
    def is_masked(self) -> bool:
        """Whether they are still wanted, and come from a survey: as a secure sum, or for noise."""
        return self.is_open and self._is_hidden

    @property
    def count(self) -> int:
        return moment_count(self._writer.schema, self._writer.plan.bundle.signature)

    def read(self, statistics: pb.Statistics) -> Moments | None:
        """Parse a device's statistics, if they are still wanted. Raises UpdateRefused for bad ones."""
        if self.is_masked or not self.is_open:
            return None
        moments = Moments(*map(np.array, (statistics.counts, statistics.sums, statistics.squares)))
        if not len(moments.counts) == len(moments.sums) == len(moments.squares) == (width := self.count):
            raise UpdateRefused(
                f"the statistics must have a count, a sum and squares for each of {width} features"
            )
        if not self._are_possible(moments):
            raise UpdateRefused("the statistics are not those of finite values, within server.max_examples")
        return moments

    def close(self, masked: Update | None = None) -> None:
        """Store the schema with the statistics that have come, or with a survey's sum.

        Only then publish it.
        """
        if masked and masked.statistics is not None and self._writer.plan.moments:
            self._writer.standardize_privately(masked.statistics, len(masked.clients))
        elif masked and masked.statistics is not None:
            if not self._are_possible(total := Moments.from_sums(masked.statistics), len(masked.clients)):
                raise FedortError("the secure sum of the features cannot be right, so some device is faulty")
            self._writer.standardize(total, len(masked.clients))
        else:
            seed, evaluation = self._writer.plan.experiment.seed, self._writer.plan.experiment.evaluation
            reports = {
                c: moments for c, moments in dict(self.reports).items() if not evaluation.is_unseen(c, seed)
            }
            self._writer.standardize(pooled(reports), len(reports))
        self.reports = {}
        self._publish()

    def _are_possible(self, moments: Moments, clients: int = 1) -> bool:
        plan, counts = self._writer.plan, moments.counts
        values = max(field.most_values for field in plan.bundle.signature)
        most = float(clients * plan.experiment.server.max_examples * values)
        if not ((counts >= 0) & (counts <= most)).all():
            return False
        squares_fit = (moments.squares >= 0) & (moments.squares <= counts * _LARGEST**2)
        return bool((squares_fit & (abs(moments.sums) <= counts * _LARGEST)).all())

    def _publish(self) -> None:
        text = msgspec.json.encode(self._writer.schema.portable()).decode()
        self.published = text, json_digest(text)
