"""The simulator's adapter for secure aggregation: the only file of the simulator that knows about it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import reduce
from operator import add

from fedort.codecs.packing import Packing
from fedort.config.experiment import Experiment
from fedort.data.schema.statistics import Moments, pooled
from fedort.rounds.messages import Task, Update
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.graph import design
from fedort.secure_aggregation.phases import traffic
from fedort.secure_aggregation.settings import amend_task, check_settings
from fedort.simulation.blocks import CohortTotals
from fedort.simulation.collector import SimulatedCollector

__all__ = ["amend_task", "check_settings", "make_collector", "pool_moments"]


def make_collector(task: Task, packing: Packing) -> SimulatedCollector:
    """The plain or the secure collector, as the task asks.

    A survey's secure sum is exact, so it is plain here.
    """
    return (_SecureStandIn if task.masking and task.kind == "train" else SimulatedCollector)(task, packing)


def pool_moments(sites: Mapping[str, Moments], experiment: Experiment) -> Moments:
    """The sites' moments together, rounded as a server would get them."""
    if not experiment.privacy.secure_aggregation:
        return pooled(sites)
    return Moments.from_sums(reduce(add, (moments.as_sums() for moments in sites.values())))


class _SecureStandIn(SimulatedCollector):
    """Simulates the rounding and the traffic of secure aggregation. Masks cancel exactly, so it has none."""

    sum_type = "float64"  # float32 cannot hold whole steps up to 2³¹
    takes_sums = False

    def __init__(self, task: Task, packing: Packing) -> None:
        self._task, self._fixed_point = task, FixedPoint(task, packing)
        self.upload_bytes = self._fixed_point.nbytes

    def totals(self, tasks: Mapping[str, Task], size_of: Callable[[str], int]) -> CohortTotals:
        return CohortTotals(
            len(tasks), sum(t.for_client(c).counts(size_of(c))["weight"] for c, t in tasks.items())
        )

    def check(self, update: Update) -> None:
        self._fixed_point.check(update)

    def receive(self, update: Update, totals: CohortTotals | None, is_faulty: bool) -> Update:
        masking, fixed_point = self._task.masking, self._fixed_point
        assert masking and totals
        up, down = traffic(design(totals.size, masking.max_dropout, masking.max_colluding))
        update = fixed_point.quantize(update, fixed_point.step(totals.size, totals.weight))
        return replace(
            update, scalars=update.scalars | {"bytes_up": self.upload_bytes + up, "bytes_down": down}
        )
