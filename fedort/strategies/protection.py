"""Start-up checks that refuse settings which would release more than [privacy] promises."""

from collections.abc import Iterable, Iterator

from fedort.config.experiment import Experiment
from fedort.core.errors import InputError, listing
from fedort.privacy.accounting import accountant
from fedort.rounds.personal import ParameterSplit
from fedort.strategies.recipe import Strategy


def check(strategy: Strategy, experiment: Experiment) -> None:
    """Refuse settings under which differential privacy would not hold."""
    if experiment.privacy.clip:
        refuse("differential privacy", _against_noise(strategy, experiment))
    if experiment.privacy.sampling == "poisson":
        refuse('privacy.sampling = "poisson"', _against_sampling(strategy, experiment))
    if experiment.privacy.clip:
        accountant()  # fail now if the extra is not installed


def refuse(protection: str, conflicts: Iterable[str]) -> None:
    """Raise an InputError for the first conflict, if there is one."""
    for conflict in conflicts:
        raise InputError(f"{protection} does not go with {conflict}")


def check_statistics(experiment: Experiment, split: ParameterSplit) -> None:
    """Refuse shared BatchNorm statistics under differential privacy."""
    statistics = [parameter.name for parameter in split.shared.parameters if parameter.role == "statistic"]
    if experiment.privacy.clip and statistics:
        raise InputError(
            f"differential privacy does not cover BatchNorm's statistics ({listing(statistics, 2)}); set "
            'model.batch_norm = "frozen", or keep them on the devices with strategy.personal'
        )


def _releases(experiment: Experiment) -> Iterator[str]:
    """The settings that release sums without noise, each with a way out."""
    data = experiment.data
    if data.schema.measures_features:
        yield 'data.standardize, whose sums have no noise; give data.mean and data.std, or set it to "site"'
    if data.standardize_target:
        yield "data.standardize_target, whose sums have no noise; give data.target_mean and data.target_std"
    scored = {
        "data.holdout": data.holdout,
        "data.site_test": data.site_test,
        "evaluation.unseen_clients": experiment.evaluation.unseen_clients,
        "evaluation.only": experiment.evaluation.only,
    }
    for key in (key for key, is_set in scored.items() if is_set):
        yield f"{key}, which releases the clients' scores without noise; evaluate on data.test"


def _against_noise(strategy: Strategy, experiment: Experiment) -> Iterator[str]:
    yield from _releases(experiment)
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
    if experiment.stopping.metric == "train_loss":
        yield 'stopping.metric = "train_loss", which is withheld'


def _against_sampling(strategy: Strategy, experiment: Experiment) -> Iterator[str]:
    if experiment.round.min_clients or experiment.round.over_select != 1 or strategy.buffered:
        yield "round.min_clients, round.over_select or FedBuff: each client must be drawn independently"
    if strategy.cohort_rule:
        yield "a cohort rule: each client must be drawn independently"
    if experiment.privacy.local_noise:
        yield "privacy.local_noise: the server sees who was drawn, so sampling hides nothing from it"
