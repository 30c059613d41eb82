"""Shamir's secret sharing, for secrets of 32 bytes."""

import math
import secrets
from collections.abc import Iterable, Mapping
from functools import lru_cache

PRIME = 2**256 + 297
SECRET_BYTES, SHARE_BYTES = 32, 33


def split(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """Split a secret into one share for each holder. Holders count from 0.

    Any `threshold` of the shares recover the secret, and fewer reveal nothing about it.
    """
    coefficients = [*(secrets.randbelow(PRIME) for _ in range(threshold - 1)), int.from_bytes(secret)]
    shares = {}
    for holder in holders:
        value = 0
        for coefficient in coefficients:
            value = value * (holder + 1) + coefficient
        shares[holder] = (value % PRIME).to_bytes(SHARE_BYTES)
    return shares


def combine(shares: Mapping[int, bytes]) -> bytes:
    """Recover a secret from its shares. Too few, or a false one, give a wrong secret without an error."""
    holders = tuple(sorted(shares))
    terms = (
        weight * int.from_bytes(shares[h]) for h, weight in zip(holders, _lagrange(holders), strict=True)
    )
    return (sum(terms) % PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(maxsize=1)  # in a complete graph, every secret has the same holders
def _lagrange(holders: tuple[int, ...]) -> list[int]:
    whole = math.prod(holder + 1 for holder in holders)
    return [
        whole // (own + 1) * pow(math.prod(other - own for other in holders if other != own), -1, PRIME)
        for own in holders
    ]
