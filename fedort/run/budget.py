"""The privacy budget at the start of a run: calibrating the noise, and correcting and logging ε."""

import logging
from dataclasses import replace

from msgspec import structs

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError
from fedort.privacy.calibration import calibrated_multiplier
from fedort.privacy.mechanism import Mechanism
from fedort.privacy.noise import SEEDED_NOISE
from fedort.rounds.messages import Checkpoint, Metrics
from fedort.store.journal import Journal
from fedort.store.run import read_metrics

log = logging.getLogger(__name__)


def resolve_noise(experiment: Experiment, journal: Journal) -> Experiment:
    """The experiment with a noise multiplier that meets its ε. A resumed run keeps its first."""
    privacy = experiment.privacy
    if privacy.epsilon is None or privacy.noise_multiplier is not None:
        return experiment
    first = journal.settled.experiment["privacy"] if journal.settled else None
    if first and first["epsilon"] != privacy.epsilon:
        raise InputError(
            f"{journal.folder}: cannot resume: privacy.epsilon was {first['epsilon'] or 'unset'} and is now "
            f"{privacy.epsilon}, which means other noise. To keep the noise under the new budget, also set "
            f"privacy.noise_multiplier = {first['noise_multiplier']}"
        )
    multiplier = first["noise_multiplier"] if first else calibrated_multiplier(experiment)
    return experiment.override({"privacy.noise_multiplier": multiplier})


def correct_epsilon(mechanism: Mechanism, journal: Journal, last: Checkpoint) -> Checkpoint:
    """Raise each recorded ε that is too low, as release 1's were with an adaptive clip.

    The checkpoint comes back corrected too, since its line of metrics may have yet to be written.
    """

    def corrected(line: Metrics) -> Metrics:
        if last.ledger is None or line.get("epsilon") is None:
            return line
        spent = mechanism.epsilon(structs.replace(last.ledger, releases=line["round"]))  # at the least
        return line | {"epsilon": spent} if spent > line["epsilon"] * (1 + 1e-6) else line

    lines = read_metrics(journal.folder)
    if lines and (newest := corrected(lines[-1])) != lines[-1]:
        journal.rewrite_metrics([corrected(line) for line in lines])
        log.warning(
            "%s: ε after round %d is %.4g, and not %.4g as an earlier fedort recorded; metrics corrected",
            *(journal.folder, len(lines), newest["epsilon"], lines[-1]["epsilon"]),
        )
    return replace(last, metrics=corrected(last.metrics))


def announce(experiment: Experiment, mechanism: Mechanism) -> None:
    """Log the noise, and warn of settings under which the run is not really private."""
    privacy, population = experiment.privacy, experiment.data.clients or experiment.round.clients or 1
    log.info("differential privacy: noise multiplier %g, δ = %g", privacy.noise_multiplier, privacy.delta)
    if not privacy.noise_multiplier:
        log.warning("privacy.noise_multiplier is 0, so updates are clipped and not private")
    elif mechanism.is_seeded:
        log.warning(SEEDED_NOISE)
    if privacy.delta * population >= 1:
        log.warning(
            "privacy.delta allows for exposing a client outright; keep it well below 1/%d", population
        )
