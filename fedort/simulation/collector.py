"""How a simulated client's update reaches the sum."""

from collections.abc import Callable, Mapping

from fedort.codecs.packing import Packing
from fedort.privacy.mechanism import enforced
from fedort.rounds.messages import Task, Update
from fedort.simulation.blocks import CohortTotals


class SimulatedCollector:
    """Does to an update what the server's plain collector would. A subclass stands in for another form."""

    sum_type = "float32"  # for a block's few updates, it rounds less than training did
    takes_sums = True  # it need not see each honest update

    def __init__(self, task: Task, packing: Packing) -> None:
        self._task, self.upload_bytes = task, packing.nbytes

    def totals(self, tasks: Mapping[str, Task], size_of: Callable[[str], int]) -> CohortTotals | None:
        """What `receive` must know about the whole cohort, if anything."""
        return None

    def check(self, update: Update) -> None:
        """Raise if an honest client could not send this update."""

    def receive(self, update: Update, totals: CohortTotals | None, is_faulty: bool) -> Update:
        """The update as the server would add it. Only a faulty one can need clipping again."""
        return enforced(update, self._task.clipping) if is_faulty else update
