"""Chooses the checkpoint that a run resumes from, when some of its files may be damaged or missing."""

import logging
from dataclasses import replace

from msgspec import structs

from fedort.privacy.mechanism import Mechanism
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.run.plan import Plan
from fedort.store.checksums import DamagedError
from fedort.store.journal import Journal

log = logging.getLogger(__name__)


def resume(plan: Plan, journal: Journal) -> Checkpoint:
    """Rewind the journal to its newest sound checkpoint, and return the checkpoint to continue from."""
    reached, faults = journal.committed, list[DamagedError]()
    for number in sorted({reached, *journal.checkpoints.rounds()}, reverse=True):
        try:
            checkpoint = journal.checkpoints.read(number)
            if plan.mechanism:
                _check_ledger(journal, plan.mechanism, checkpoint)
            checkpoint = plan.driver.restore(journal, checkpoint, plan.task)
            break
        except DamagedError as fault:
            faults.append(fault)
    else:
        raise DamagedError(
            f"{faults[0]}, and there is no earlier round that the run could go on from. "
            "Restore what is lost from a copy, or start a new run in another folder"
        )

    # Seeded noise repeats to the bit, so a repeated round releases nothing new. Secret noise would.
    spent = []
    if faults and plan.mechanism and not plan.mechanism.is_seeded:
        spent = _write_off(checkpoint, max(reached, journal.asked_round), plan.mechanism)
    journal.rewind(checkpoint.round, spent)
    if faults:
        log.warning("%s; going back to round %d", faults[0], checkpoint.round)
    for lost in spent:
        log.warning("round %d may have been published, so it stays spent and is not repeated", lost.round)
    return spent[-1] if spent else checkpoint


def _check_ledger(journal: Journal, mechanism: Mechanism, checkpoint: Checkpoint) -> None:
    """Compare the ledger with what the settings imply, since in format 1 it has no checksum."""
    ledger, implied = checkpoint.ledger, structs.replace(mechanism.opening, releases=checkpoint.round)
    if ledger is None or ledger != structs.replace(implied, norm=ledger.norm, sites=ledger.sites):
        path = journal.checkpoints.path(checkpoint.round)
        raise DamagedError(f"{path}: the checkpoint is damaged: its privacy ledger does not fit the run")


def _write_off(last: Checkpoint, through: int, mechanism: Mechanism) -> list[Checkpoint]:
    """Checkpoints that replace lost rounds: each spends its share of ε and leaves the weights unchanged."""
    rounds = []
    for number in range(last.round + 1, through + 1):
        ledger, buffers = mechanism.write_off(last)
        metrics: Metrics = {"round": number, "seconds": 0.0, "clients": 0, "train_loss": None}
        metrics |= {"bytes_up": 0, "bytes_down": 0} | mechanism.metrics(ledger, last)
        rounds.append(
            last := replace(last, round=number, cohort=(), metrics=metrics, ledger=ledger, noise=buffers)
        )
    return rounds
