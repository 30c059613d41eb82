"""Start-up checks that refuse settings which would release more than [privacy] promises."""

from collections.abc import Iterable, Iterator

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError, listing
from fedort.privacy.accounting import accountant
from fedort.privacy.blt import MAX_ROUNDS
from fedort.rounds.personal import ParameterSplit
from fedort.strategies.recipe import Strategy


def check(strategy: Strategy, experiment: Experiment) -> None:
    """Refuse settings under which differential privacy would not hold."""
    if experiment.privacy.clip:
        refuse("differential privacy", _releases(experiment))
    if experiment.privacy.clips_updates:
        refuse("differential privacy", _against_noise(strategy, experiment))
    if experiment.privacy.unit == "example":
        refuse('privacy.unit = "example"', _against_dp_sgd(experiment))
    if experiment.privacy.sampling == "poisson":
        refuse('privacy.sampling = "poisson"', _against_sampling(strategy, experiment))
    if experiment.privacy.clip:
        accountant()  # fail now if the extra is not installed


def refuse(protection: str, conflicts: Iterable[str]) -> None:
    """Raise an InputError for the first conflict, if there is one."""
    for conflict in conflicts:
        raise InputError(f"{protection} does not go with {conflict}")


def check_statistics(experiment: Experiment, split: ParameterSplit) -> None:
    """Refuse shared BatchNorm statistics under client-level privacy."""
    statistics = [parameter.name for parameter in split.shared.parameters if parameter.role == "statistic"]
    if experiment.privacy.clips_updates and statistics:
        raise InputError(
            f"differential privacy does not cover BatchNorm's statistics ({listing(statistics, 2)}); set "
            'model.batch_norm = "frozen", or keep them on the devices with strategy.personal'
        )


def check_population(experiment: Experiment, population: int | None) -> None:
    """Refuse participation limits under which so many clients could not fill the rounds."""
    privacy, cohort, rounds = experiment.privacy, experiment.round.clients or 1, experiment.rounds
    gap, most = min(privacy.min_separation, rounds), privacy.max_participations or rounds
    if population and population < cohort * gap:
        way_out = f"lower privacy.min_separation to {population // cohort}"
    elif population and population * most < cohort * rounds:
        way_out = f"raise privacy.max_participations to {-(-cohort * rounds // population)}"
    else:
        return
    needed = max(cohort * gap, -(-cohort * rounds // most))
    raise InputError(
        f"within the participation limits, {rounds} rounds of {cohort} need {needed:,} clients, and there "
        f"are {population:,}; {way_out}, or lower round.clients"
    )


def _releases(experiment: Experiment) -> Iterator[str]:
    """The settings that release sums without noise, each with a way out."""
    schema, privacy = experiment.data.schema, experiment.privacy
    noisy = "whose sums have no noise; measure them within the budget with privacy.statistics, or give"
    if schema.measures_features and not privacy.statistics:
        yield f"data.standardize, {noisy} data.mean and data.std"
    if schema.measures_target and not privacy.statistics:
        yield f"data.standardize_target, {noisy} data.target_mean and data.target_std"
    if experiment.evaluation.only:
        yield "evaluation.only, which releases the clients' scores without noise; evaluate on data.test"
    if experiment.stopping.metric == "train_loss":
        yield 'stopping.metric = "train_loss", which is withheld'
    if privacy.noise == "correlated" and max(experiment.rounds, privacy.planned_rounds or 0) > MAX_ROUNDS:
        yield f'noise = "correlated" for more than {MAX_ROUNDS:,} rounds'


def _against_dp_sgd(experiment: Experiment) -> Iterator[str]:
    if experiment.data.standardize == "site":
        yield (
            'data.standardize = "site", by which one example would change all the others; measure within the '
            "budget with privacy.statistics, or give data.mean and data.std"
        )
    local = experiment.local
    spans = local.epochs or local.steps, *(own.epochs or own.steps for own in (local.clients or {}).values())
    if any(isinstance(span, tuple) for span in spans):
        yield "a range of local epochs or steps, since a site's noise is measured out for one length"


def _against_noise(strategy: Strategy, experiment: Experiment) -> Iterator[str]:
    if strategy.reducer:
        yield "a reducer such as the median: the noise is measured out for a sum"
    if strategy.buffered and experiment.privacy.clip and experiment.privacy.clip.kind == "adaptive":
        yield "both FedBuff and an adaptive clip: a stale update was clipped to another norm"
    if experiment.compression.upload.resolved().error_feedback:
        yield (
            "error feedback, which carries a client's change into later rounds and past the norm; "
            "set compression.upload.error_feedback = false"
        )
    if any(change.clients for change in experiment.changes):
        yield "a change of round.clients, for which the noise was measured out; change min_clients"
    if experiment.privacy.noise == "distributed" and any(change.min_clients for change in experiment.changes):
        yield "a change of round.min_clients, for which the shares of distributed noise were sized"


def _against_sampling(strategy: Strategy, experiment: Experiment) -> Iterator[str]:
    if experiment.round.min_clients or experiment.round.over_select != 1 or strategy.buffered:
        yield "round.min_clients, round.over_select or FedBuff: each client must be drawn independently"
    if strategy.cohort_rule:
        yield "a cohort rule: each client must be drawn independently"
    if experiment.privacy.has_limits or experiment.privacy.noise != "independent":
        yield "participation limits, or noise that is not independent: no accountant combines them"
    if experiment.privacy.unit == "example":
        yield 'privacy.unit = "example", under which each site samples its own examples'
    if experiment.privacy.local_noise:
        yield "privacy.local_noise: the server sees who was drawn, so sampling hides nothing from it"
