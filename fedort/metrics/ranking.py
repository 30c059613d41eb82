"""Metrics of how scores rank the examples: ROC AUC, average precision and the C-index.

Each comes with a bound on its error, which is zero unless the scores were put into bins.
"""

import numpy as np

from fedort.core.arrays import Array

Bounded = tuple[float, float]

_PAIRS_AT_ONCE = 2**22


def by_score(scores: Array, truth: Array) -> Array:
    """An exact histogram: the negatives and the positives that have each distinct score, from the lowest."""
    distinct, places = np.unique(scores, return_inverse=True)
    return (
        np.bincount(places + len(distinct) * truth, minlength=2 * len(distinct)).reshape(2, -1).astype(float)
    )


def roc_auc(negatives: Array, positives: Array) -> Bounded:
    """The chance that a positive outranks a negative. A pair in one bin counts as half, and may be either."""
    pairs, tied = negatives.sum() * positives.sum(), (negatives * positives).sum()
    return ((positives * negatives.cumsum()).sum() - tied / 2) / pairs, tied / 2 / pairs


def average_precision(negatives: Array, positives: Array) -> Bounded:
    """The mean precision at each positive, without interpolation.

    Within its bin, one may be first or last.
    """
    new_false, new_true = negatives[positives > 0], positives[positives > 0]
    false, true = (x[::-1].cumsum()[::-1][positives > 0] for x in (negatives, positives))
    precision, most = true / (true + false), true / (true + false - new_false)
    least = (true - new_true + 1) / (true - new_true + 1 + false)
    error = np.maximum(most - precision, precision - least)
    return (new_true * precision).sum() / new_true.sum(), (new_true * error).sum() / new_true.sum()


def concordance(risks: Array, times: Array, events: Array) -> float:
    """Harrell's C: how often one who had the event has a higher risk than one who outlasted them."""
    agreeing = pairs = np.float64(0)
    for some in np.array_split(np.flatnonzero(events), 1 + len(risks) ** 2 // _PAIRS_AT_ONCE):
        time, risk = times[some, None], risks[some, None]
        at_risk = (times > time) | ((times == time) & ~events)
        agreeing += (
            np.count_nonzero(at_risk & (risks < risk)) + np.count_nonzero(at_risk & (risks == risk)) / 2
        )
        pairs += np.count_nonzero(at_risk)
    return float(agreeing / pairs)


def binned_concordance(censored: Array, events: Array) -> Bounded:
    """The same from counts by time and by risk. A pair within one bin of either may go any way."""
    everyone = censored + events
    later = everyone[::-1].cumsum(0)[::-1] - everyone
    pairs, tied = (events * later.sum(1, keepdims=True)).sum(), (events * later).sum()
    agreeing = (events * (later.cumsum(1) - later)).sum()
    died = events.sum(1)
    unordered = (died * censored.sum(1) + died * (died - 1) / 2).sum()
    index, least, most = (agreeing + tied / 2) / pairs, agreeing, agreeing + tied + unordered
    return index, max(index - least / (pairs + unordered), most / (pairs + unordered) - index)
