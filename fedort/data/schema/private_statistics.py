"""Federated statistics under differential privacy: the features' bounds, a site's sums, and the estimate."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedort.config.settings import PrivacySettings, Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing, suggestion
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.schema.columns import one_hot_names
from fedort.data.schema.statistics import Moments, feature_count, measured_values, moment_count, quantity
from fedort.privacy.moments import bounded_sums, estimate, with_noise
from fedort.privacy.noise import Noise
from fedort.rounds.messages import NoisyMoments

_KEY = "privacy.statistics.bounds"
Bounds = Sequence[float]


def noisy_moments(privacy: PrivacySettings, schema: Schema, signature: Signature) -> NoisyMoments | None:
    """How clients are to measure their features, if the run has them do so within its budget."""
    if (settings := privacy.statistics) is None:
        return None
    if not (schema.standardize is True or schema.standardize_target):
        raise InputError(
            "privacy.statistics would spend ε on nothing; set data.standardize = true, or unset it"
        )
    if not schema.awaits_statistics:
        return None
    if isinstance(given := settings.bounds, dict):
        known = [*(schema.features or ()), *(schema.target or ()), "*"]
        for name in given.keys() - known:
            raise InputError(f"{_KEY}: there is no column {name}; {suggestion(name, known)}")
    named, pairs = given if isinstance(given, dict) else {"*": given}, list[Bounds]()
    if schema.measures_features:
        features = _bounds(named, schema.features, feature_count(schema, signature), schema)
        pairs += [[bound * (schema.scale or 1) for bound in pair] for pair in features]
    if schema.measures_target:
        pairs += _bounds(named, schema.target, quantity(schema, signature)[1], schema)
    lows, highs = zip(*pairs, strict=True)
    own = (settings.noise_multiplier or 0.0) * privacy.devices_add_noise
    return NoisyMoments(lows, highs, privacy.unit == "example", own)


def noisy_sums(
    data: Dataset, schema: Schema, signature: Signature, terms: NoisyMoments, noise: Noise, client: str
) -> Array:
    """What one client sends."""
    lows, highs, parts = np.array(terms.lows), np.array(terms.highs), []
    if not (len(lows) == len(highs) == moment_count(schema, signature) and (lows < highs).all()):
        raise InputError("the server's bounds do not fit the features")
    for width, chunks in measured_values(data, schema, signature):
        parts.append(sum(bounded_sums(values, lows[:width], highs[:width]) for values in chunks))
        lows, highs = lows[width:], highs[width:]
    sums = np.concatenate(parts, axis=1).ravel() / (1 if terms.by_example else len(data))
    return with_noise(sums, terms.noise_multiplier, noise, client)


def estimated(total: Array, clients: int, terms: NoisyMoments, multiplier: float, noise: Noise) -> Moments:
    """The moments that the clients' sums suggest, with the server's noise unless they have added theirs."""
    total = total.astype(float)
    if terms.noise_multiplier:
        means, variances = estimate(total, terms, multiplier * math.sqrt(clients))
    else:
        means, variances = estimate(with_noise(total, multiplier, noise), terms, multiplier)
    return Moments(np.ones(len(means)), means, variances)


def _bounds(
    named: Mapping[str, Bounds], columns: Sequence[str] | None, count: int, schema: Schema
) -> list[Bounds]:
    """The bounds of each value that these columns give. "*" stands for all that are not named."""
    found: list[tuple[str, Bounds | None]] = []
    for column in columns or ():
        names = one_hot_names(column, schema)
        found += [(column, named.get(column, named.get("*")) if names == [column] else (0, 1))] * len(names)
    if len(found) != count:  # arrays or pictures, or a column of lists
        found = [found[0] if len(found) == 1 else ('"*"', named.get("*"))] * count
    if lacking := [column for column, bounds in found if bounds is None]:
        raise InputError(
            f"{_KEY} lacks {listing(dict.fromkeys(lacking), 40)}; give each a least and a greatest value"
        )
    return [bounds for _, bounds in found if bounds]
