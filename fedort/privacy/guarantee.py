"""A run's privacy guarantee in plain words, for whoever has to sign it off."""

import math
from collections.abc import Iterator

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError
from fedort.privacy import blt, calibration, dp_sgd
from fedort.privacy.accounting import rho
from fedort.privacy.mechanism import ExampleLevel
from fedort.privacy.noise import secret_noise
from fedort.privacy.shares import fewest_survivors, honest_survivors

_SIZES = 100, 1000, 10_000, 100_000  # of the sites for which DP-SGD's noise is shown
_NEIGHBOURS = {
    "client": "Two runs that differ only in that one client's updates are replaced by zeros. Its data is "
    "hidden, but not the fact that it took part",
    "example": "Two runs that differ only in that one site has one example more. The site's stated number of "
    "examples is taken to be public, and the same in both",
}


def unprotected_scores(experiment: Experiment) -> list[str]:
    """The keys by which a private run scores clients' data without noise, which only a simulation may."""
    data, unseen = experiment.data, experiment.evaluation.unseen_clients
    keys = {
        "data.holdout": data.holdout,
        "data.site_test": data.site_test,
        "evaluation.unseen_clients": unseen,
    }
    return [key for key, is_set in keys.items() if is_set and experiment.privacy.clip]


def guarantee(experiment: Experiment, epsilon: float | None, rounds: int) -> dict[str, str]:
    """The guarantee after so many rounds, by heading. The experiment's noise must have been fitted."""
    privacy = experiment.privacy
    unit = "One client, with all of its data"
    if privacy.unit == "example":
        unit = (
            "One example: a row, a picture, or a window or block as it is cut from a series or from plain "
            "text. A person with several is protected less"
        )
    if epsilon is not None:
        factor = f"{math.exp(epsilon):.3g}" if epsilon < 100 else "an astronomical factor"
        bound = (
            f"ε = {epsilon:.4g} and δ = {privacy.delta:g}, for {rounds} rounds. Between two neighbours, "
            f"the chance of any outcome differs by at most a factor of {factor}, plus δ"
        )
    elif privacy.noise_multiplier == 0:
        bound = "None, since there is no noise"
    else:
        bound = f"δ = {privacy.delta:g}, and an ε that depends on each site's number of examples"
    return {
        "Protected": unit,
        "Neighbours": _NEIGHBOURS[privacy.unit],
        "Guarantee": bound,
        "Method": ". ".join(_method(experiment)),
        "Trusted": _trusted(experiment),
        "Also released": "; ".join(_also_released(experiment)),
        "Not covered": "Other runs on the same data, which add to ε. The code has not been audited",
    }


def forecast(experiment: Experiment) -> dict[str, str]:
    """The guarantee of a run that has yet to start, and the noise that it would add."""
    privacy, rounds, cohort = experiment.privacy, experiment.rounds, experiment.round.clients or 1
    assert privacy.clip and privacy.clip.norm
    if privacy.unit == "example":
        return guarantee(experiment, privacy.epsilon, rounds) | dict(_by_size(experiment))
    multiplier = privacy.noise_multiplier or 0.0
    while rounds and calibration.spent(experiment, multiplier, rounds) > (privacy.epsilon or math.inf):
        rounds -= max(1, rounds // 1000)  # the budget would stop it sooner
    if not rounds:
        raise InputError("round 1 would exceed privacy.epsilon; raise that, or privacy.noise_multiplier")
    spent, events = (
        calibration.spent(experiment, multiplier, rounds),
        calibration.releases(experiment, multiplier, rounds),
    )
    own = calibration.split_noise(experiment, multiplier)[0]
    if privacy.devices_add_noise:
        own *= math.sqrt(cohort / (honest_survivors(experiment) if privacy.noise == "distributed" else 1))
    error = own * blt.running_error(privacy.blt, min(rounds, blt.MAX_ROUNDS))
    noise = (
        f"{own:.4g} clips are drawn for each value of a round's sum, which is "
        f"{own * privacy.clip.norm / cohort:.3g} in the mean of {cohort} clients. The running sum is off by "
        f"{error:.3g} clips, as a root mean square"
    )
    concentrated = {"ρ (zCDP)": f"{rho(events):.6g}"} if multiplier and privacy.sampling == "none" else {}
    return (
        guarantee(experiment, spent if spent < math.inf else None, rounds) | concentrated | {"Noise": noise}
    )


def _by_size(experiment: Experiment) -> Iterator[tuple[str, str]]:
    mechanism, local = ExampleLevel(experiment, secret_noise), experiment.local
    for size in _SIZES:
        try:
            each = dp_sgd.one_round(mechanism.terms, local.batch_size, size, local.step_count(size))
        except InputError as error:
            yield f"With {size:,} examples", f"Refused: {error}"
            continue
        spent = dp_sgd.spent(mechanism.terms, each, mechanism.limits.within(experiment.rounds))
        deviation = each.noise_multiplier * mechanism.terms.norm / (each.sampling_rate * size)
        yield (
            f"With {size:,} examples",
            f"Noise multiplier {each.noise_multiplier:g}, which is {deviation:.3g} in each value of a step's "
            f"gradient. All the rounds would spend ε = {spent:.4g}"
            + ", so the budget stops the run sooner"
            * (spent > (mechanism.terms.epsilon or math.inf)),
        )


def _method(experiment: Experiment) -> Iterator[str]:
    privacy = experiment.privacy
    assert privacy.clip
    norm = (
        "a norm that adapts, privately"
        if privacy.clip.kind == "adaptive"
        else f"a norm of {privacy.clip.norm:g}"
    )
    multiplier = f"with the multiplier {privacy.noise_multiplier}"
    if privacy.unit == "example":
        yield f"DP-SGD: each site draws its batches at random, and clips each example's gradient to {norm}"
        amount = "calibrated to its size" if privacy.noise_multiplier is None else multiplier
        yield f"It adds Gaussian noise to each step, {amount}"
    else:
        yield f"Each client's update is clipped to {norm}"
        who = "Each device" if privacy.local_noise else "The server"
        yield {
            "independent": f"{who} adds Gaussian noise, {multiplier}",
            "correlated": f"The server adds Gaussian noise, correlated over rounds (DP-FTRL), {multiplier}",
            "distributed": f"Each device adds a share of discrete Gaussian noise, {multiplier} in all",
        }[privacy.noise]
    if privacy.sampling == "poisson":
        yield "ε counts on each client being drawn at random, and on the draws staying secret"
    elif privacy.has_limits:
        most = calibration.limits_of(privacy).within(experiment.rounds)
        yield f"A client takes part in at most {most} rounds, at least {privacy.min_separation} apart"
    else:
        yield "A client may take part in every round"
    if privacy.statistics:
        yield "ε includes the noisy sums from which the features' means and deviations come"


def _trusted(experiment: Experiment) -> str:
    privacy, honest = experiment.privacy, "The server must follow the protocol"
    if privacy.unit == "example" or privacy.local_noise:
        return f"The site's own machine, which adds the noise. {honest}, and send a true model"
    if privacy.noise == "distributed":
        return (
            f"At least {honest_survivors(experiment)} of the {fewest_survivors(experiment)} or more devices "
            f"in each sum, to add their share and keep it secret. {honest}, and sees only noisy sums"
        )
    sees = "each round's sum" if privacy.shows_only_sums else "each client's update"
    folder = ", and whoever can read the run's folder or its backups, whose buffers undo the noise"
    return f"The server, which sees {sees} before the noise{folder * bool(privacy.blt)}"


def _also_released(experiment: Experiment) -> Iterator[str]:
    yield "Which clients took part in each round, when, and how long they took"
    yield "the names of the columns, classes and categories"
    if experiment.privacy.unit == "example":
        yield "each site's number of examples"
    if experiment.data.test:
        yield "scores on data.test, which is not protected"
    if scored := unprotected_scores(experiment):
        yield f"scores from {' and '.join(scored)}, WHICH ARE NOT PRIVATE"
