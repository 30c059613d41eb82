"""The differential privacy that a site requires of a run, and the check of each task against it."""

import math
from dataclasses import dataclass

from fedort.client.sending import Declined
from fedort.core.errors import InputError
from fedort.privacy import accounting
from fedort.privacy.accounting import ROUNDING, Gaussian
from fedort.privacy.shares import check_grid
from fedort.rounds.messages import Limits, Task
from fedort.store.site_record import RunRecord
from fedort.wire.job import Job

_ASKED = {"train": "an update", "evaluate": "scores", "measure": "the sums of the features"}


@dataclass(frozen=True)
class Demands:
    """The most ε that one run may spend. With `local_noise` the device counts it, and trusts no server to.

    `budget` is the most that all runs together may spend on any one example, which requires DP-SGD.
    """

    max_epsilon: float | None = None
    max_delta: float = 1e-5
    local_noise: bool = False
    budget: float | None = None

    def __post_init__(self) -> None:
        for name, most in ("max_epsilon", self.max_epsilon), ("budget", self.budget):
            if most is not None and not 0 < most < math.inf:
                raise InputError(f"{name} must be above 0, not {most}")
        if not 0 < self.max_delta < 1:
            raise InputError(f"max_delta must be between 0 and 1, not {self.max_delta}")
        if self.local_noise and self.max_epsilon is None:
            raise InputError("local_noise needs max_epsilon, or any noise would do")
        if self.local_noise or self.budget:
            accounting.accountant()  # fail now if the extra is not installed

    def check_job(self, job: Job) -> None:
        """Raise Declined if the stated terms fall short."""
        if self.budget and job.unit != "example":
            raise Declined('this client has a budget, which needs a run with privacy.unit = "example"')
        if self.max_epsilon is None or self.budget:  # its ledger holds DP-SGD to both
            return
        required = f"this client requires ε ≤ {self.max_epsilon:g} at δ ≤ {self.max_delta:g}"
        if job.unit != "client":
            raise Declined(
                f"the run protects each example, and {required} for all its data; a budget accepts that"
            )
        if job.epsilon is None or job.delta is None:
            raise Declined(f"the server states no differential privacy for the run, and {required}")
        if job.epsilon > self.max_epsilon * ROUNDING or job.delta > self.max_delta:
            raise Declined(f"the run has ε = {job.epsilon:.4g} at δ = {job.delta:g}, and {required}")
        if self.local_noise and not job.local_noise:
            raise Declined("the run's noise is added by the server, and this client requires its own")

    def allow_without_noise(self, what: str) -> None:
        if self.max_epsilon or self.budget:
            raise Declined(f"the server asks for {what} without the differential privacy that it stated")

    def check_task(self, task: Task, job: Job, run: RunRecord) -> bool:
        """Raise Declined if a task goes beyond the terms. Returns whether it has added to the run's ε."""
        if job.kind == "evaluate" and task.kind == "train":
            raise Declined("the server asks for training in a job that it said would only evaluate")
        if job.rounds is not None and task.round > job.rounds:
            raise Declined(f"the server asks for more than the {job.rounds} rounds that it stated")
        stated = Limits(job.max_participations, job.min_separation)
        if task.kind == "train" and stated not in (task.limits, Limits()):
            raise Declined("the server's task has other participation limits than it stated")
        if task.shares and task.clipping:
            check_grid(task.clipping, task.shares)
        if not _protects(task, by_example=bool(self.budget)):
            self.allow_without_noise(_ASKED[task.kind])
        if self.budget or not (self.local_noise and self.max_epsilon):
            return False
        if task.round < run.noisy_round:
            raise Declined(
                f"this device has counted its ε up to round {run.noisy_round}, and the server has gone back. "
                f"Its operator can run fedort steer --write-off {run.noisy_round}"
            )
        # A round's noise is drawn once, under whichever of its tasks gets that far. So the least counts.
        counted = run.last_precision if task.round == run.noisy_round else 0.0
        if (precision := _precision(task)) <= counted:
            return False
        total = run.precision + precision - counted
        spent, most = accounting.epsilon([Gaussian(total**-0.5)], self.max_delta), self.max_epsilon
        if not spent <= most * ROUNDING:
            raise Declined(f"this task would bring ε to {spent:.4g}, beyond this client's {most:g}")
        run.noisy_round, run.precision, run.last_precision = task.round, total, precision
        return True


def _protects(task: Task, by_example: bool) -> bool:
    """Whether the task has differential privacy, for the unit that the site counts by."""
    if task.kind == "measure":
        return task.moments is not None and task.moments.by_example == bool(task.dp_sgd) == by_example
    return task.kind == "train" and (task.dp_sgd if by_example else task.clipping) is not None


def _precision(task: Task) -> float:
    """1/σ² for one round, in units of what one client can change. Gaussian mechanisms compose by its sum."""
    if task.kind == "train" and (clipping := task.clipping):
        deviations = [clipping.noise / clipping.norm, *[clipping.count_noise] * clipping.adaptive]
    else:
        deviations = [task.moments.noise_multiplier if task.moments else 0]
    return sum(1 / max(deviation, 1e-9) ** 2 for deviation in deviations)
