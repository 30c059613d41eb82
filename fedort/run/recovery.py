"""Choosing the checkpoint that a run goes on from, when some of its files may be damaged or missing."""

import logging
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from fedort.config.experiment import Experiment
from fedort.coordinator.coordinator import ledger_metrics
from fedort.coordinator.tasks import make_task
from fedort.privacy.mechanism import Mechanism
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.store.checksums import DamagedError
from fedort.store.client_states import ClientStates
from fedort.store.journal import Journal
from fedort.store.run import CLIENTS
from fedort.strategies.aggregator import Aggregator

log = logging.getLogger(__name__)


def resume(journal: Journal, experiment: Experiment, aggregator: Aggregator, simulated: bool) -> Checkpoint:
    """Take a run that has rounds back to its newest sound checkpoint, and return the one to go on from."""
    reached, faults = journal.committed, list[DamagedError]()
    for number in sorted({reached, *journal.checkpoints.rounds()}, reverse=True):
        try:
            checkpoint = journal.checkpoints.read(number)
            if aggregator.mechanism:
                _check_ledger(journal, aggregator.mechanism, checkpoint)
            if simulated:
                checkpoint = _with_its_clients(journal, experiment, aggregator, checkpoint)
            break
        except DamagedError as fault:
            faults.append(fault)
    else:
        raise DamagedError(
            f"{faults[0]}, and there is no earlier round that the run could go on from. "
            "Restore what is lost from a copy, or start a new run in another folder"
        )

    # A simulation repeats its seeded noise to the bit, and so releases nothing new. A server cannot.
    spent = []
    if faults and aggregator.mechanism and not simulated:
        spent = _write_off(checkpoint, max(reached, journal.asked_round), aggregator.mechanism)
    journal.rewind(checkpoint.round, spent)
    if faults:
        log.warning("%s; going back to round %d", faults[0], checkpoint.round)
    for lost in spent:
        log.warning("round %d may have been published, so it stays spent and is not repeated", lost.round)
    return spent[-1] if spent else checkpoint


def _check_ledger(journal: Journal, mechanism: Mechanism, checkpoint: Checkpoint) -> None:
    """Compare the ledger with what the settings imply, since in format 1 it has no checksum."""
    ledger, first = checkpoint.ledger, mechanism.write_off(Checkpoint(0, checkpoint.weights))
    if ledger is None or ledger != structs.replace(first, releases=checkpoint.round, norm=ledger.norm):
        path = journal.checkpoints.path(checkpoint.round)
        raise DamagedError(f"{path}: the checkpoint is damaged: its privacy ledger does not fit the run")


def _with_its_clients(
    journal: Journal, experiment: Experiment, aggregator: Aggregator, checkpoint: Checkpoint
) -> Checkpoint:
    """Check what a simulation needs beside the checkpoint: its clients' states, and their tasks' weights."""
    for number in {flight.round - 1 for flight in checkpoint.timeline.flights} - {0, checkpoint.round}:
        journal.checkpoints.read(number)
    states = ClientStates(journal.folder / CLIENTS)
    if not checkpoint.counted and make_task(experiment, aggregator, checkpoint, "train", 1, 0).keeps_state:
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


def _write_off(last: Checkpoint, through: int, mechanism: Mechanism) -> list[Checkpoint]:
    """Stand-ins for lost rounds, which spend their share of the budget and leave the weights unchanged."""
    rounds = []
    for number in range(last.round + 1, through + 1):
        ledger = mechanism.write_off(last)
        metrics: Metrics = {"round": number, "seconds": 0.0, "clients": 0, "train_loss": None}
        metrics |= {"bytes_up": 0, "bytes_down": 0} | ledger_metrics(mechanism, ledger, last)
        rounds.append(last := replace(last, round=number, cohort=(), metrics=metrics, ledger=ledger))
    return rounds
