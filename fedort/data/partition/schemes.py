"""The partition schemes (IID, Dirichlet, shards and others), and each client's holdout split."""

import numpy as np

from fedort.config.settings import Partition
from fedort.core.arrays import Array
from fedort.core.errors import InputError
from fedort.core.randomness import generator, permutation
from fedort.data.dataset import Dataset

BY_LABEL = ("dirichlet", "shards", "labels")
_BINS = 10
_MAX_DRAWS = 1000
_MAX_DRAWN_SHARES = 2 * 10**7  # over all draws, so that giving up takes a second or two


def partition(settings: Partition, labels: Array, clients: int, seed: int) -> list[Array]:
    """Split row numbers among clients. Schemes that ignore labels use only the length of `labels`."""
    keys, examples = settings.resolved(), len(labels)
    if clients * (keys.min_size or 1) > examples:
        each = f" with {keys.min_size} each" if (keys.min_size or 1) > 1 else ""
        raise InputError(f"{examples} examples are too few for data.clients = {clients}{each}")
    order, random = permutation(examples, seed, "partition"), generator(seed, "partition", keys.kind)
    if keys.kind == "iid":
        return np.array_split(order, clients)
    if keys.kind == "quantity":
        assert keys.alpha and keys.min_size
        spare = _apportion(examples - clients * keys.min_size, random.dirichlet([keys.alpha] * clients))
        return np.split(order, np.cumsum(spare + keys.min_size)[:-1])

    order = order[np.argsort(labels[order], kind="stable")]  # by class, and at random within one
    if keys.kind == "shards":
        return _shards(order, clients, keys.per_client or 1, random)
    sizes = np.unique(labels, return_counts=True)[1]
    counts = (_dirichlet if keys.kind == "dirichlet" else _few_labels)(sizes, clients, keys, random)
    return group(np.repeat(np.tile(np.arange(clients), len(sizes)), counts.ravel()), order)


def as_classes(values: Array, settings: Partition) -> Array:
    """What stands for the classes of a quantity: its quantiles, or for shards the values themselves."""
    values = values.astype(np.float32)
    if settings.kind == "shards":
        return values
    return np.searchsorted(np.sort(values), values) * (settings.bins or _BINS) // len(values)


def group(owners: Array, rows: Array) -> list[Array]:
    """Group rows by their owner's number, in the owners' order."""
    return np.split(rows[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])


def hold_out(data: Dataset, fraction: float, seed: int, client: str) -> tuple[Dataset, Dataset]:
    """Split a client's data into training and held-out examples, the same in every round.

    Windows over a time series overlap, so the last ones are held out.
    """
    count = held_out_count(len(data), fraction)
    if not count:
        return data, data.select(slice(0))
    if data.schema.window:
        return data.select(slice(-count)), data.select(slice(-count, None))
    order = permutation(len(data), seed, "holdout", client)
    return data.select(order[count:]), data.select(order[:count])


def held_out_count(examples: int, fraction: float) -> int:
    """How many examples a client holds out. At least one is left to train on."""
    return max(0, min(round(fraction * examples), examples - 1))


def _apportion(total: int, shares: Array) -> Array:
    """Whole numbers in the given proportions, which add up to `total`."""
    bounds = np.cumsum(shares)
    counts: Array = np.diff(np.rint(bounds / bounds[-1] * total).astype(np.int64), prepend=0)
    return counts


def _shards(by_class: Array, clients: int, per_client: int, random: np.random.Generator) -> list[Array]:
    """McMahan et al. 2017: equal slices of the examples sorted by label, dealt at random."""
    if clients * per_client > len(by_class):
        raise InputError(
            f"{len(by_class)} examples are too few for {clients} clients with {per_client} shards each"
        )
    shards = np.array_split(by_class, clients * per_client)
    hands = random.permutation(len(shards)).reshape(clients, per_client)
    return [np.concatenate([shards[at] for at in hand]) for hand in hands]


def _dirichlet(sizes: Array, clients: int, keys: Partition, random: np.random.Generator) -> Array:
    """Examples by class and client, each class shared out by its own draw. Li et al. 2022 (NIID-Bench)."""
    assert keys.alpha and keys.min_size
    draws = max(1, min(_MAX_DRAWS, _MAX_DRAWN_SHARES // (len(sizes) * max(clients, 100))))
    for _ in range(draws):
        counts, held = np.zeros((len(sizes), clients), np.int64), np.zeros(clients, np.int64)
        for label, size in enumerate(sizes):
            # A Dirichlet draw among those with room is the same as a draw among all, with the rest set to 0.
            room = held < (sizes.sum() / clients if keys.balance else np.inf)
            counts[label, room] = _apportion(size, random.dirichlet(np.full(room.sum(), keys.alpha)))
            held += counts[label]
        if keys.top_up:
            return _topped_up(counts, keys.min_size)
        if held.min() >= keys.min_size:
            return counts
    raise InputError(
        f"in {draws} Dirichlet draws at alpha = {keys.alpha:g}, one of the {clients} clients always had "
        f"fewer than min_size = {keys.min_size} examples; raise alpha, use fewer clients, or set "
        "data.partition.top_up = true"
    )


def _topped_up(counts: Array, least: int) -> Array:
    """Bring each client up to `least` examples, taken from the largest client's largest class."""
    held = counts.sum(axis=0)
    for client in np.flatnonzero(held < least):
        while held[client] < least:
            donor = held.argmax()
            label = counts[:, donor].argmax()
            moved = min(least - held[client], held[donor] - least, counts[label, donor])
            counts[label, [client, donor]] += moved, -moved
            held[[client, donor]] += moved, -moved
    return counts


def _few_labels(sizes: Array, clients: int, keys: Partition, random: np.random.Generator) -> Array:
    """Each client has `per_client` classes, and each class is shared equally among those that have it."""
    classes, per_client = len(sizes), keys.per_client or 1
    if not per_client <= classes <= clients * per_client:
        raise InputError(
            f"{clients} clients with data.partition.per_client = {per_client} labels each cannot share "
            f"{classes} classes"
        )
    holds, holders = np.zeros((classes, clients), bool), np.zeros(classes)
    for client in range(clients):  # the least held classes first, so that none is left out
        chosen = np.argsort(holders + random.random(classes))[:per_client]
        holds[chosen, client] = True
        holders[chosen] += 1
    if (holders > sizes).any():
        short = np.argmax(holders > sizes)
        raise InputError(
            f"a class with {sizes[short]} examples is too small for its {holders[short]:g} clients"
        )
    return np.array([_apportion(size, row) for size, row in zip(sizes, holds, strict=True)])
