"""Calibrates a round's noise, and works out how much of it the accountant may count on."""

from functools import partial

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError
from fedort.privacy.accounting import calibrate


def sampling_rate(experiment: Experiment) -> float:
    """The chance of taking part that the accountant may count on."""
    if experiment.privacy.sampling == "none":
        return 1.0
    assert experiment.round.clients and experiment.data.clients
    return experiment.round.clients / experiment.data.clients


def split_noise(experiment: Experiment, multiplier: float) -> tuple[float, float]:
    """The noise multiplier of Δ, and the deviation of the noise on the count of unclipped clients.

    A fixed clip has no count. An adaptive one shares the noise as in Theorem 1 of Andrew et al. 2021.
    """
    if (count_noise := _count_noise(experiment, multiplier)) is None:
        return multiplier, 0.0
    if multiplier and 2 * count_noise <= multiplier:
        raise _too_little_count_noise(multiplier / 2)
    return multiplier and (multiplier**-2 - (2 * count_noise) ** -2) ** -0.5, count_noise


def effective_multiplier(experiment: Experiment, multiplier: float) -> float:
    """The multiplier of the one Gaussian mechanism that reveals as much as Δ and the count together.

    The theorem lets a client move the count by ½. Replacing a clipped update by zeros turns its vote from
    −½ to ½, which moves the count by 1, so the count costs 1/σ² where the theorem allows 1/(2σ)².
    """
    if not (multiplier and (count_noise := _count_noise(experiment, multiplier))):
        return multiplier
    return float((multiplier**-2 - (2 * count_noise) ** -2 + count_noise**-2) ** -0.5)


def calibrated_multiplier(experiment: Experiment) -> float:
    """The least `noise_multiplier` with which all the rounds stay within `privacy.epsilon`."""
    privacy = experiment.privacy
    assert privacy.clip is not None and privacy.epsilon is not None
    solve = partial(calibrate, privacy.epsilon, sampling_rate(experiment), experiment.rounds, privacy.delta)
    if privacy.clip.count_noise is not None and privacy.clip.count_noise <= (least := solve()):
        raise _too_little_count_noise(least)
    return solve(partial(effective_multiplier, experiment))


def _count_noise(experiment: Experiment, multiplier: float) -> float | None:
    clip = experiment.privacy.clip
    if clip is None or clip.kind != "adaptive":
        return None
    if clip.count_noise is not None:
        return clip.count_noise
    return multiplier and max((experiment.round.clients or 1) / 20, 2 * multiplier)


def _too_little_count_noise(least: float) -> InputError:
    return InputError(f"privacy.clip.count_noise would use up the whole budget; raise it above {least:g}")
