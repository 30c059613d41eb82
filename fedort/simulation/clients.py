"""A simulation's clients: loading their data and devices, and checking their stored states on a resume."""

from contextlib import suppress
from dataclasses import dataclass, replace

from fedort.config.experiment import Experiment
from fedort.coordinator.tasks import MakeTask
from fedort.core.errors import InputError, suggestion
from fedort.data.examples import Examples
from fedort.data.partition.population import Population
from fedort.data.partition.schemes import held_out_count
from fedort.data.partition.training_data import TrainingData
from fedort.rounds.messages import Checkpoint
from fedort.run.driver import Clients
from fedort.simulation.faults import check_fault
from fedort.simulation.fleet import Fleet
from fedort.store.bundle import Bundle
from fedort.store.checksums import DamagedError
from fedort.store.client_states import ClientStates
from fedort.store.journal import Journal
from fedort.store.run import CLIENTS


@dataclass(frozen=True)
class SimulatedClients(Clients):
    """The clients' data, and the model of their devices."""

    population: Population
    fleet: Fleet


def load_clients(
    settings: Experiment,
    bundle: Bundle,
    test: Examples | None,
    data: TrainingData,
    journal: Journal | None = None,
) -> SimulatedClients:
    """Partition the data, and refuse clients that the model could not train on."""
    check_fault(settings.fleet.faulty, bundle.signature)
    population = data.population(settings.data, bundle.signature, settings.seed, test)
    if bundle.index.smallest_batch > 1:
        for client in (
            () if data.is_function else population.clients
        ):  # a function's are made only when needed
            size = population.size_of(client)
            size -= held_out_count(size, settings.data.holdout)
            bundle.check_batch(size, f"{client}: the number of training examples")
    unseen = settings.evaluation.unseen_clients
    named = {
        "local.clients": settings.local.clients,
        "evaluation.unseen_clients": unseen if isinstance(unseen, tuple) else (),
    }
    for key, client in ((key, client) for key, clients in named.items() for client in clients or ()):
        if client not in population.clients:
            raise InputError(
                f"{key}: there is no client {client}; {suggestion(client, population.clients[:1000])}"
            )
    apart = sum(settings.evaluation.is_unseen(c, settings.seed) for c in population.clients) if unseen else 0
    if unseen and not apart:
        raise InputError(
            f"evaluation.unseen_clients = {unseen} chose none of the clients; raise it, or name them"
        )
    fleet = Fleet(settings.fleet, population, settings.seed)
    digests = {"data.train": population.digest, "fleet.trace": fleet.digest}
    if journal and journal.settled:
        stored = str(journal.settled.identity.get("data.train")).removeprefix("sha256:")
        if stored != population.digest and population.had_digest(stored):
            digests["data.train"] = stored
    return SimulatedClients(
        len(population.clients), digests, population.schema, population, fleet, unseen=apart
    )


def restore_clients(journal: Journal, checkpoint: Checkpoint, make_task: MakeTask) -> Checkpoint:
    """Check the clients' states and the weights of their unfinished tasks, or raise DamagedError."""
    for number in {flight.round - 1 for flight in checkpoint.timeline.flights} - {0, checkpoint.round}:
        journal.checkpoints.read(number)
    states = ClientStates(journal.folder / CLIENTS)
    if not checkpoint.counted and make_task(checkpoint, "train", 1, 0).keeps_state:
        checkpoint = replace(checkpoint, counted=_counted_in_format_1(journal, states, checkpoint))
    for client, number in checkpoint.counted.items():
        states.read_round(client, number)
    return checkpoint


def _counted_in_format_1(journal: Journal, states: ClientStates, last: Checkpoint) -> dict[str, int]:
    """Each client's last round, from the cohorts. Format 1 did not record it for a simulation."""
    counted: dict[str, int] = {}
    for number in journal.checkpoints.rounds():
        with suppress(DamagedError):
            cohort = journal.checkpoints.facts(number).cohort if number <= last.round else ()
            counted |= dict.fromkeys(cohort, number)
    if last.ledger and states.folder.exists():  # a private client that has only ever diverged wrote no state
        return {client: number for client, number in counted.items() if states.rounds(client)}
    return counted
