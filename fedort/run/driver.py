"""What differs between the simulator and the server when a run is planned or resumed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedort.config.experiment import Experiment
from fedort.config.settings import Schema
from fedort.coordinator.tasks import MakeTask
from fedort.engine.compute import Compute
from fedort.privacy.noise import Noise, secret_noise
from fedort.rounds.messages import Checkpoint, Task
from fedort.store.journal import Journal
from fedort.strategies import Strategy


@dataclass(frozen=True)
class Driver:
    """A driver's description of itself. The defaults suit one whose clients are elsewhere."""

    name: str  # stored in the run's header, so that no other driver resumes the run
    # Its way of collecting updates may refuse some settings, and add to each task.
    check: Callable[[Strategy, Experiment], None]
    amend_task: Callable[[Task, Experiment], Task]
    free_keys: tuple[str, ...] = ()  # further settings that may change when the run is resumed
    noise: Callable[[int], Noise] = lambda seed: secret_noise
    versions: Callable[[Compute], dict[str, str]] = lambda compute: {}  # to record beside the libraries'
    # Checks the other files that a checkpoint depends on, and returns the checkpoint to resume from.
    restore: Callable[[Journal, Checkpoint, MakeTask], Checkpoint] = lambda journal, last, make_task: last
    is_steered: bool = False  # whether an operator may take a run back to any round that it keeps


@dataclass(frozen=True)
class Clients:
    """What a driver knows about its clients before the first round."""

    count: int | None
    digests: Mapping[str, str | None]  # of the inputs that only the driver reads, by experiment key
    schema: Schema | None  # completed from their training data, if the driver has that
    unseen: int | None = field(default=None, kw_only=True)  # how many never train, if it knows them all
