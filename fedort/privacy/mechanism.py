"""A run's differential privacy as the server sees it: its tasks, its noise, and what is spent."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.privacy import blt, calibration, dp_sgd
from fedort.privacy.clipping import clipped
from fedort.privacy.noise import Noise, SeededNoise
from fedort.privacy.shares import honest_survivors, shares_for
from fedort.rounds.messages import SITE, Checkpoint, Clipping, DpSgd, Ledger, Metrics, State, Task, Update

_NORMS = 1e-8, 1e12  # between which an adaptive norm stays, as a given one must


class Mechanism(ABC):
    """The mechanism of an experiment whose noise has been fitted."""

    def __init__(self, experiment: Experiment, noise: Noise) -> None:
        self._experiment, self._privacy, self.noise = experiment, experiment.privacy, noise
        self.is_seeded, self.limits = isinstance(noise, SeededNoise), calibration.limits_of(self._privacy)
        assert self._privacy.clip and self._privacy.clip.norm
        multiplier, rate = self._privacy.noise_multiplier or 0.0, calibration.sampling_rate(experiment)
        self.opening = Ledger(0, multiplier, rate, self._privacy.clip.norm)

    def protect(self, task: Task, last: Checkpoint) -> Task:
        """The training task that follows this checkpoint, with the client's part of the mechanism."""
        return structs.replace(task, limits=self.limits) if self._privacy.has_limits else task

    @abstractmethod
    def epsilon(self, ledger: Ledger) -> float:
        """The ε that a ledger has spent."""

    def write_off(self, last: Checkpoint) -> tuple[Ledger, State]:
        """The ledger and buffers after a round that released nothing, but whose budget is spent anyway."""
        parameters = self._privacy.blt
        buffers = {name: blt.decayed(parameters, x) for name, x in last.noise.items()} if parameters else {}
        return self._next(last), buffers

    def metrics(self, ledger: Ledger, last: Checkpoint) -> Metrics:
        """What a private round reports, given its ledger and the checkpoint before it."""
        spent = min(self.epsilon(ledger), self._enforced_budget)
        return {"epsilon": spent if spent < math.inf else None}

    def overdraft(self, last: Checkpoint) -> str | None:
        """The reason to stop, if another round would exceed the budget."""
        if (budget := self._privacy.epsilon) and (spent := self.epsilon(self._next(last))) > budget:
            return f"round {last.round + 1} would bring ε to {spent:.4g}, and privacy.epsilon is {budget:g}"
        return None

    @abstractmethod
    def planned_epsilon(self, rounds: int) -> float:
        """The most that so many rounds will spend, or infinity if that is not known."""

    @property
    def _enforced_budget(self) -> float:
        return math.inf

    def _next(self, last: Checkpoint) -> Ledger:
        ledger = last.ledger or self.opening
        return structs.replace(ledger, releases=ledger.releases + 1)


class ClientLevel(Mechanism):
    """Gaussian noise on a round's sum (McMahan et al. 2018), and adaptive clipping (Andrew et al. 2021)."""

    def __init__(self, experiment: Experiment, noise: Noise) -> None:
        super().__init__(experiment, noise)
        privacy, self.denominator = experiment.privacy, experiment.round.clients or 1
        assert privacy.clip is not None and privacy.noise_multiplier is not None
        self._clip, self._adaptive = privacy.clip, privacy.clip.kind == "adaptive"
        self._multiplier, self._count_noise = calibration.split_noise(experiment, privacy.noise_multiplier)
        # Of the noise's deviation, what each device adds.
        self._part = honest_survivors(experiment) ** -0.5 if privacy.noise == "distributed" else 1.0

    def protect(self, task: Task, last: Checkpoint) -> Task:
        norm, own = (last.ledger or self.opening).norm, self._part * self._privacy.devices_add_noise
        clipping = Clipping(norm, self._adaptive, own * self._multiplier * norm, own * self._count_noise)
        shares = shares_for(self._experiment, clipping) if self._privacy.noise == "distributed" else None
        return structs.replace(super().protect(task, last), weighted=False, clipping=clipping, shares=shares)

    def release(
        self, totals: Mapping[str, Array], unclipped: float, last: Checkpoint
    ) -> tuple[Ledger, State]:
        """Turn the sums of the jointly clipped vectors into noisy means, in place.

        Returns the new ledger, and any buffers. Those are in units of the noise's deviation, so the norm may
        change from round to round.
        """
        ledger, buffers, is_central = (
            last.ledger or self.opening,
            State(),
            not self._privacy.devices_add_noise,
        )
        for name, total in totals.items():
            if is_central:
                draw = self.noise(len(total), "sum" if name == "delta" else name, ledger.releases)
                if self._privacy.blt:
                    draw, buffers[name] = blt.correlate(self._privacy.blt, draw, last.noise.get(name))
                total += self._multiplier * ledger.norm * draw
            total /= self.denominator
        if is_central:
            unclipped += self._count_noise * self.noise(1, "count", ledger.releases)[0]
        norm, clip = ledger.norm, self._clip
        if clip.lr and clip.quantile:
            share = min(1, max(0, 0.5 + unclipped / self.denominator))
            norm = min(_NORMS[1], max(_NORMS[0], norm * math.exp(-clip.lr * (share - clip.quantile))))
        return structs.replace(self._next(last), norm=norm), buffers

    def epsilon(self, ledger: Ledger) -> float:
        return calibration.spent(self._experiment, ledger.noise_multiplier, ledger.releases)

    def planned_epsilon(self, rounds: int) -> float:
        whole = structs.replace(self.opening, releases=rounds)
        return min(self.epsilon(whole), self._privacy.epsilon or math.inf)

    def metrics(self, ledger: Ledger, last: Checkpoint) -> Metrics:
        clip = {"clip": (last.ledger or self.opening).norm} if self._adaptive else {}
        return super().metrics(ledger, last) | clip


class ExampleLevel(Mechanism):
    """DP-SGD on each site. The server only follows the ε of the site that may have spent the most."""

    def __init__(self, experiment: Experiment, noise: Noise) -> None:
        super().__init__(experiment, noise)
        privacy = experiment.privacy
        self.terms = DpSgd(
            self.opening.norm,
            privacy.noise_multiplier,
            privacy.epsilon,
            privacy.delta,
            self.limits.within(privacy.planned_rounds or experiment.rounds),
            privacy.statistics.noise_multiplier if privacy.statistics else None,
            experiment.local.micro_batch_size,
        )

    def protect(self, task: Task, last: Checkpoint) -> Task:
        return structs.replace(super().protect(task, last), dp_sgd=self.terms)

    def count(self, sums: Mapping[str, float], last: Checkpoint) -> Ledger:
        """The ledger after a round with these summed scalars."""
        ledger, named = self._next(last), (key.split("/") for key in sums if key.startswith(SITE))
        sites = {*ledger.sites, *((int(examples), int(steps)) for _, examples, steps in named)}
        return structs.replace(ledger, sites=tuple(sorted(sites)))

    def epsilon(self, ledger: Ledger) -> float:
        size, rounds = self._experiment.local.batch_size, self.limits.within(ledger.releases)
        each = (dp_sgd.one_round(self.terms, size, *site) for site in ledger.sites)
        return max((dp_sgd.spent(self.terms, site, rounds) for site in each), default=0.0)

    def planned_epsilon(self, rounds: int) -> float:
        return self._enforced_budget

    @property
    def _enforced_budget(self) -> float:
        """A site that joins late has spent less than the ledger assumes, and none goes beyond the budget."""
        return self._privacy.epsilon or math.inf


def make_mechanism(experiment: Experiment, noise: Noise) -> Mechanism | None:
    if not experiment.privacy.clip:
        return None
    return (ClientLevel if experiment.privacy.unit == "client" else ExampleLevel)(experiment, noise)


def enforced(update: Update, clipping: Clipping | None) -> Update:
    """Clip an update again, to the bounds that the accountant assumes. An honest one is unchanged."""
    if clipping is None or clipping.noise:
        return update
    count = {"unclipped": min(0.5, max(-0.5, update.scalars["unclipped"]))} if clipping.adaptive else {}
    return replace(update, scalars=update.scalars | count, vectors=clipped(update.vectors, clipping.norm))
