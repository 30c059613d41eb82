"""Settling a private run's noise, once."""

import logging

from fedort.core.errors import InputError
from fedort.core.experiment import Experiment
from fedort.privacy.accounting import calibrate
from fedort.privacy.mechanism import sampling_rate
from fedort.privacy.noise import SEEDED_NOISE
from fedort.store.journal import Journal

log = logging.getLogger(__name__)


def resolve_noise(experiment: Experiment, journal: Journal) -> Experiment:
    """With a noise multiplier, given the cohort and the population. An extended run keeps its first."""
    privacy = experiment.privacy
    if privacy.epsilon is None or privacy.noise_multiplier is not None:
        return experiment
    first = journal.header.experiment["privacy"] if journal.header and journal.committed else None
    if first and first["epsilon"] != privacy.epsilon:
        raise InputError(
            f"{journal.folder}: cannot resume: privacy.epsilon was {first['epsilon'] or 'unset'} and is now "
            f"{privacy.epsilon}, which means other noise. To keep the noise under the new budget, also set "
            f"privacy.noise_multiplier = {first['noise_multiplier']}"
        )
    multiplier = (
        first["noise_multiplier"]
        if first
        else calibrate(privacy.epsilon, sampling_rate(experiment), experiment.rounds, privacy.delta)
    )
    return experiment.override({"privacy.noise_multiplier": multiplier})


def announce(experiment: Experiment, is_simulated: bool) -> None:
    privacy, population = experiment.privacy, experiment.data.clients or experiment.round.clients or 1
    log.info("differential privacy: noise multiplier %g, δ = %g", privacy.noise_multiplier, privacy.delta)
    if not privacy.noise_multiplier:
        log.warning("privacy.noise_multiplier is 0, so updates are clipped and not private")
    elif is_simulated:
        log.warning(SEEDED_NOISE)
    if privacy.delta * population >= 1:
        log.warning(
            "privacy.delta allows for exposing a client outright; keep it well below 1/%d", population
        )
