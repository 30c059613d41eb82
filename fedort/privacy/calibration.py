"""What a run's rounds spend of ε, and the settings of the noise that keep them within a budget."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from fedort.config.experiment import Experiment
from fedort.config.settings import PrivacySettings
from fedort.config.validation import flatten, plain
from fedort.core.errors import InputError
from fedort.privacy import accounting, blt
from fedort.privacy.accounting import Gaussian
from fedort.rounds.messages import Limits

# The keys that are worked out at a run's first start, unless they are given, and then stay as they are.
FITTED = tuple(
    f"privacy.{key}"
    for key in (
        "planned_rounds",
        "blt.decays",
        "blt.scales",
        "statistics.noise_multiplier",
        "noise_multiplier",
    )
)


def limits_of(privacy: PrivacySettings) -> Limits:
    return Limits(privacy.max_participations, privacy.min_separation)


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


def releases(experiment: Experiment, multiplier: float, rounds: int) -> list[Gaussian]:
    """The Gaussian mechanisms that reveal as much of one client as so many rounds do.

    Theorem 1 lets a client move the count by ½. Replacing a clipped update by zeros turns its vote from −½
    to ½, which moves the count by 1, so the count costs 1/σ² where the theorem allows 1/(2σ)².
    """
    privacy, limits = experiment.privacy, limits_of(experiment.privacy)
    measuring = statistics_releases(privacy)
    if not (multiplier and rounds):
        return [Gaussian(multiplier, 1, rounds), *measuring]
    times = limits.within(rounds)
    stretch = blt.sensitivity(privacy.blt, limits, rounds) / times**0.5  # which is 1 for independent noise
    if sigma := _count_noise(experiment, multiplier):
        each = (max(0.0, multiplier**-2 - (2 * sigma) ** -2) * stretch**2 + sigma**-2) ** -0.5
    else:
        each = multiplier / stretch
    return [Gaussian(each, sampling_rate(experiment), times), *measuring]


def statistics_releases(privacy: PrivacySettings) -> list[Gaussian]:
    return [Gaussian(privacy.statistics.noise_multiplier or 0)] if privacy.statistics else []


def spent(experiment: Experiment, multiplier: float, rounds: int) -> float:
    """The ε of so many rounds, for one client."""
    privacy = experiment.privacy
    convert = accounting.concentrated_epsilon if privacy.noise == "distributed" else accounting.epsilon
    return convert(releases(experiment, multiplier, rounds), privacy.delta)


def calibrated_multiplier(experiment: Experiment) -> float:
    """The least `noise_multiplier` with which all the planned rounds stay within `privacy.epsilon`."""
    privacy, rounds = experiment.privacy, experiment.privacy.planned_rounds or experiment.rounds
    assert privacy.clip is not None and privacy.epsilon is not None
    guess = accounting.single_multiplier(privacy.epsilon, privacy.delta)
    if privacy.clip.count_noise is not None:
        alone = {"privacy.clip": 1, "privacy.blt": None}  # the count is like Δ with independent noise
        if privacy.clip.count_noise <= (least := calibrated_multiplier(experiment.override(alone))):
            raise _too_little_count_noise(least)
    return accounting.calibrate(partial(spent, experiment, rounds=rounds), privacy.epsilon, guess)


def fitted(experiment: Experiment, first: Mapping[str, Any] | None = None) -> Experiment:
    """The experiment with its `FITTED` keys: those of a run's `first` settings, or else new ones."""
    if not experiment.privacy.clip:
        return experiment
    if first:
        now, then = fitted_keys(experiment.to_dict()), fitted_keys(first)
        return experiment.override({k: then[k] for k in FITTED if now[k] is None and then[k] is not None})
    privacy, keys = experiment.privacy, dict[str, Any]()
    rounds = privacy.planned_rounds or experiment.rounds
    if privacy.unit == "example":  # each site calibrates for itself
        keys["privacy.planned_rounds"] = rounds
    if privacy.noise == "correlated" and not privacy.blt:
        keys["privacy.blt"] = plain(blt.fit(limits_of(privacy), rounds))
    if privacy.epsilon and (statistics := privacy.statistics) and statistics.noise_multiplier is None:
        whole = accounting.single_multiplier(privacy.epsilon, privacy.delta)
        keys["privacy.statistics.noise_multiplier"] = accounting.short(whole / math.sqrt(statistics.share))
    experiment = experiment.override(keys)
    if privacy.epsilon and spent(experiment, 1, 0) >= privacy.epsilon:
        raise InputError("privacy.statistics would use up the whole budget; give it a smaller share")
    if privacy.unit == "client" and privacy.noise_multiplier is None:
        return experiment.override({"privacy.noise_multiplier": calibrated_multiplier(experiment)})
    return experiment


def fitted_keys(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = flatten(settings["privacy"], "privacy.")
    return {key: given.get(key) for key in FITTED}


def _count_noise(experiment: Experiment, multiplier: float) -> float | None:
    clip = experiment.privacy.clip
    if clip is None or clip.kind != "adaptive":
        return None
    if clip.count_noise is not None:
        return clip.count_noise
    return multiplier and max((experiment.round.clients or 1) / 20, 2 * multiplier)


def _too_little_count_noise(least: float) -> InputError:
    return InputError(f"privacy.clip.count_noise would use up the whole budget; raise it above {least:g}")
