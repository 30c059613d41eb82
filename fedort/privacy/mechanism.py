"""Gaussian noise on a round's sum (McMahan et al. 2018), and adaptive clipping (Andrew et al. 2021)."""

import math
from collections.abc import Mapping
from dataclasses import replace

from msgspec import structs

from fedort.config.experiment import Experiment
from fedort.core.arrays import Array
from fedort.privacy import accounting
from fedort.privacy.calibration import effective_multiplier, sampling_rate, split_noise
from fedort.privacy.clipping import clipped
from fedort.privacy.noise import Noise, SeededNoise
from fedort.rounds.messages import Checkpoint, Clipping, Ledger, Metrics, Update

_NORMS = 1e-8, 1e12  # between which an adaptive norm stays, as a given one must


class Mechanism:
    """The Gaussian mechanism of a resolved experiment, which has a clip and a noise multiplier."""

    def __init__(self, experiment: Experiment, noise: Noise) -> None:
        privacy, self.denominator = experiment.privacy, experiment.round.clients or 1
        assert privacy.clip is not None and privacy.noise_multiplier is not None
        self._privacy, self._clip, self._noise = privacy, privacy.clip, noise
        self.is_seeded = isinstance(noise, SeededNoise)
        self._adaptive = privacy.clip.kind == "adaptive"
        self._experiment = experiment
        self._multiplier, self._count_noise = split_noise(experiment, privacy.noise_multiplier)
        assert privacy.clip.norm is not None
        self._opening = Ledger(0, privacy.noise_multiplier, sampling_rate(experiment), privacy.clip.norm)

    def clipping(self, last: Checkpoint) -> Clipping:
        """The clipping and local noise for the round after this checkpoint."""
        ledger = last.ledger or self._opening
        if not self._privacy.local_noise:
            return Clipping(ledger.norm, self._adaptive)
        return Clipping(ledger.norm, self._adaptive, self._multiplier * ledger.norm, self._count_noise)

    def release(self, totals: Mapping[str, Array], unclipped: float, last: Checkpoint) -> Ledger:
        """Turn the sums of the jointly clipped vectors into noisy means, in place. Returns the new ledger."""
        ledger = last.ledger or self._opening
        for name, total in totals.items():
            if not self._privacy.local_noise:
                label = "sum" if name == "delta" else name
                total += self._multiplier * ledger.norm * self._noise(len(total), label, ledger.releases)
            total /= self.denominator
        if not self._privacy.local_noise:
            unclipped += self._count_noise * self._noise(1, "count", ledger.releases)[0]
        norm, clip = ledger.norm, self._clip
        if clip.lr and clip.quantile:
            share = min(1, max(0, 0.5 + unclipped / self.denominator))
            norm = min(_NORMS[1], max(_NORMS[0], norm * math.exp(-clip.lr * (share - clip.quantile))))
        return structs.replace(ledger, releases=ledger.releases + 1, norm=norm)

    def write_off(self, last: Checkpoint) -> Ledger:
        """The ledger after a round that released nothing, but whose budget is spent all the same."""
        ledger = last.ledger or self._opening
        return structs.replace(ledger, releases=ledger.releases + 1)

    def epsilon(self, ledger: Ledger) -> float:
        """The ε that a ledger has spent."""
        multiplier = effective_multiplier(self._experiment, ledger.noise_multiplier)
        return accounting.epsilon(multiplier, ledger.sampling_rate, ledger.releases, self._privacy.delta)

    def metrics(self, ledger: Ledger, last: Checkpoint) -> Metrics:
        """What a private round reports, given its ledger and the checkpoint before it."""
        spent = self.epsilon(ledger)
        metrics: Metrics = {"epsilon": spent if spent < math.inf else None}
        return metrics | ({"clip": self.clipping(last).norm} if self._adaptive else {})

    def overdraft(self, last: Checkpoint) -> str | None:
        """The reason to stop, if another round would exceed the budget."""
        if (budget := self._privacy.epsilon) and (spent := self.epsilon(self.write_off(last))) > budget:
            return f"round {last.round + 1} would bring ε to {spent:.4g}, and privacy.epsilon is {budget:g}"
        return None


def enforced(update: Update, clipping: Clipping | None) -> Update:
    """Clip an update again, to the bounds that the accountant assumes. An honest one is unchanged."""
    if clipping is None or clipping.noise:
        return update
    count = {"unclipped": min(0.5, max(-0.5, update.scalars["unclipped"]))} if clipping.adaptive else {}
    return replace(update, scalars=update.scalars | count, vectors=clipped(update.vectors, clipping.norm))
