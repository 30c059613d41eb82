"""The privacy budget at the start of a run: calibrating the noise, and correcting and logging ε."""

import logging
from dataclasses import replace
from typing import Any

from msgspec import structs

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError
from fedort.privacy.calibration import fitted, fitted_keys
from fedort.privacy.guarantee import unprotected_scores
from fedort.privacy.mechanism import Mechanism
from fedort.privacy.noise import SEEDED_NOISE
from fedort.privacy.shares import honest_survivors
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.store.journal import Journal
from fedort.store.requests import Requests
from fedort.store.run import read_metrics

log = logging.getLogger(__name__)


def resolve_noise(experiment: Experiment, journal: Journal) -> Experiment:
    """The experiment with noise that meets its ε. A resumed run keeps its first."""
    privacy, first = experiment.privacy, journal.settled.experiment if journal.settled else None
    if first and privacy.epsilon and privacy.noise_multiplier is None:
        budget, multiplier = first["privacy"]["epsilon"], first["privacy"]["noise_multiplier"]
        if budget != privacy.epsilon:
            way_out = (
                f"To keep the noise under the new budget, also set privacy.noise_multiplier = {multiplier}"
            )
            raise InputError(
                f"{journal.folder}: cannot resume: privacy.epsilon was {budget or 'unset'} and is now "
                f"{privacy.epsilon}, which means other noise. "
                + ("Undo that, or start a new run from this one's export" if multiplier is None else way_out)
            )
    return fitted(experiment, first)


def noise_identity(experiment: Experiment) -> dict[str, Any]:
    """The part of a run's identity that `resolve_noise` settles."""
    is_shared = experiment.privacy.noise == "distributed"
    shares = (
        {"the number of clients whose shares make up the noise": honest_survivors(experiment)}
        if is_shared
        else {}
    )
    return fitted_keys(experiment.to_dict()) | shares


def correct_epsilon(mechanism: Mechanism, journal: Journal, last: Checkpoint) -> Checkpoint:
    """Raise each recorded ε that is too low, as release 1's were with an adaptive clip.

    The checkpoint comes back corrected too, since its line of metrics may have yet to be written.
    """

    def corrected(line: Metrics) -> Metrics:
        if last.ledger is None or line.get("epsilon") is None:
            return line
        spent = mechanism.epsilon(
            structs.replace(last.ledger, releases=line["round"], sites=())
        )  # at the least
        return line | {"epsilon": spent} if spent > line["epsilon"] * (1 + 1e-6) else line

    lines = read_metrics(journal.folder)
    if lines and (newest := corrected(lines[-1])) != lines[-1]:
        journal.rewrite_metrics([corrected(line) for line in lines])
        log.warning(
            "%s: ε after round %d is %.4g, and not %.4g as an earlier fedort recorded; metrics corrected",
            *(journal.folder, len(lines), newest["epsilon"], lines[-1]["epsilon"]),
        )
    return replace(last, metrics=corrected(last.metrics))


def check_written_off(journal: Journal) -> None:
    """Refuse to go on from a backup, until its operator has said which rounds the first server began."""
    rounds = (request.write_off for _, request in Requests(journal.folder).pending())
    if not any(number is not None and number >= journal.committed for number in rounds):
        raise InputError(
            f"{journal.folder} is a backup, and repeating a round that the first server released would "
            f"spend more than its ε. Run: fedort steer {journal.folder} --write-off ROUND, with the last "
            f"round that the first server began, or {journal.committed} if it began no later one"
        )


def announce(experiment: Experiment, mechanism: Mechanism) -> None:
    """Log the noise, and warn of settings under which the run is not really private."""
    privacy, population = experiment.privacy, experiment.data.clients or experiment.round.clients or 1
    noise = "calibrated by each site" if privacy.noise_multiplier is None else f"{privacy.noise_multiplier:g}"
    log.info(
        "differential privacy for each %s: noise multiplier %s, δ = %g", privacy.unit, noise, privacy.delta
    )
    if scored := unprotected_scores(experiment):
        log.warning("the scores from %s have no noise, and are not private", " and ".join(scored))
    if privacy.noise_multiplier == 0:
        log.warning("privacy.noise_multiplier is 0, so updates are clipped and not private")
    elif mechanism.is_seeded:
        log.warning(SEEDED_NOISE)
    if privacy.clips_updates and privacy.delta * population >= 1:
        log.warning(
            "privacy.delta allows for exposing a client outright; keep it well below 1/%d", population
        )
