"""The [fleet] table."""

import math
from bisect import bisect
from itertools import accumulate
from statistics import NormalDist
from typing import Annotated, Literal

from msgspec import Meta

from fedort.config.settings.base import Amount, Positive, Proportion, Section
from fedort.config.settings.text_format import TextFormat

RATES = ("speed", "download", "upload")
CHANCES = ("availability", "dropout")


class Distribution(Section, frozen=True, kw_only=True):
    """How a trait varies over the clients: log-normally, uniformly, or among given values."""

    median: Amount | None = None
    sigma: Annotated[float, Meta(ge=0, le=10)] | None = None
    low: Amount | None = None
    high: Amount | None = None
    values: tuple[Amount, ...] | None = None
    shares: tuple[Proportion, ...] | None = None

    def __post_init__(self) -> None:
        given = {key for key in self.__struct_fields__ if getattr(self, key) not in (None, ())}
        if given not in ({"median"}, {"median", "sigma"}, {"low", "high"}, {"values"}, {"values", "shares"}):
            raise ValueError("give a number, { median, sigma }, { low, high } or { values, shares }")
        if self.low is not None and self.high is not None and self.low > self.high:
            raise ValueError("low is above high")
        if self.shares and (len(self.shares) != len(self.values or ()) or abs(sum(self.shares) - 1) > 1e-6):
            raise ValueError("shares needs one number for each of values, and they must add up to 1")

    @property
    def landmarks(self) -> list[float]:
        """The values that the user stated, for checking their range."""
        return [
            value for value in (self.median, self.low, self.high, *(self.values or ())) if value is not None
        ]

    def quantile(self, rank: float) -> float:
        """The value of the client at `rank`, from 0 to 1. Listed `values` are taken in their order."""
        if self.values:
            shares = self.shares or [1 / len(self.values)] * len(self.values)
            return self.values[bisect(list(accumulate(shares))[:-1], rank)]
        if self.low is not None and self.high is not None:
            return self.low + rank * (self.high - self.low)
        return (self.median or 0) * math.exp((self.sigma or 0) * NormalDist().inv_cdf(rank))


class Faulty(Section, frozen=True, kw_only=True):
    """Simulated Byzantine clients: their attack, and their share of the population."""

    kind: Literal["label-flip", "sign-flip", "noise"]
    fraction: Proportion = 0.2
    scale: Amount = 1.0

    def __post_init__(self) -> None:
        if self.kind == "label-flip" and self.scale != 1:
            raise ValueError("scale belongs to sign-flip or noise, not to label-flip")


class FleetSettings(TextFormat, frozen=True, kw_only=True):
    """The simulated devices' speeds, availability and faults. The inherited keys describe the trace file."""

    speed: Distribution | None = None
    download: Distribution | None = None
    upload: Distribution | None = None
    availability: Distribution | None = None
    dropout: Distribution | None = None
    period: Positive | None = None
    trace: str | None = None
    faulty: Faulty | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in (*RATES, *CHANCES):
            values = trait.landmarks if (trait := getattr(self, key)) else []
            if key in RATES and 0 in values:
                raise ValueError(f"{key} must be above 0")
            if key in CHANCES and any(value > 1 for value in values):
                raise ValueError(f"{key} is a share, from 0 to 1")

    @classmethod
    def bare_key(cls, value: object) -> str:
        return "speed"

    @property
    def models_time(self) -> bool:
        """Whether the simulation needs a virtual clock."""
        return any(getattr(self, key) for key in (*RATES, *CHANCES, "trace"))
