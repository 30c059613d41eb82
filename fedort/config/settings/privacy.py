"""The [privacy] table."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fedort.config.settings.base import Amount, Choice, Count, Fraction, Number, Positive, Proportion, Section

_Open = Annotated[float, Meta(gt=0, lt=1)]
Norm = Annotated[float, Meta(ge=1e-8, le=1e12)]  # beyond which float32 could not square it

_Multiplier = Annotated[float, Meta(ge=0, le=1e6)]

_DIFFERENTIAL = (
    *("noise_multiplier", "epsilon", "delta", "sampling", "local_noise", "unit", "noise"),
    *("max_participations", "min_separation", "planned_rounds", "blt", "statistics"),
)
_SECURE = ("max_dropout", "max_colluding", "range")


class Clip(Choice, frozen=True, kw_only=True):
    """The bound on an update's L2 norm: fixed, or adapted to a quantile of the norms."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "fixed": {"norm": None},
        "adaptive": {"norm": 0.1, "quantile": 0.5, "lr": 0.2, "count_noise": None},
    }

    kind: str = "fixed"
    norm: Norm | None = None
    quantile: _Open | None = None
    lr: Annotated[float, Meta(gt=0, le=10)] | None = None
    count_noise: Amount | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kind == "fixed" and self.norm is None:
            raise ValueError('give a norm, or kind = "adaptive"')

    @classmethod
    def bare_key(cls, value: object) -> str:
        return "kind" if isinstance(value, str) and not value[:1].isdecimal() else "norm"


class Blt(Section, frozen=True, kw_only=True):
    """The parameters of a buffered linear Toeplitz mechanism: a decay θ and a scale ω for each buffer."""

    decays: tuple[Proportion, ...]
    scales: tuple[Proportion, ...]

    def __post_init__(self) -> None:
        if not 1 <= len(self.decays) == len(self.scales) <= 16:
            raise ValueError("give as many decays as scales, from 1 to 16 of each")
        if sum(self.scales) > 1:
            raise ValueError("the scales must add up to at most 1, or the sensitivity is not known")


class PrivateStatistics(Section, frozen=True, kw_only=True):
    """How the features' means and deviations are measured within the budget."""

    bounds: tuple[Number, ...] | dict[str, tuple[Number, ...]]  # of all values, or by column
    share: _Open = 0.1
    noise_multiplier: _Multiplier | None = None

    def __post_init__(self) -> None:
        for pair in self.bounds.values() if isinstance(self.bounds, dict) else [self.bounds]:
            if len(pair) != 2 or pair[0] >= pair[1]:
                raise ValueError("bounds are the least value and the greatest, as in [0, 120]")


class PrivacySettings(Section, frozen=True, kw_only=True):
    """Differential privacy and secure aggregation."""

    clip: Clip | None = None
    noise_multiplier: _Multiplier | None = None
    epsilon: Annotated[float, Meta(ge=1e-3, le=1e6)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, lt=1)] = 1e-5
    sampling: Literal["none", "poisson"] = "none"
    local_noise: bool = False
    unit: Literal["client", "example"] = "client"
    noise: Literal["independent", "correlated", "distributed"] = "independent"
    max_participations: Count | None = None
    min_separation: Count = 1
    planned_rounds: Count | None = None
    blt: Blt | None = None
    statistics: PrivateStatistics | None = None
    secure_aggregation: bool = False
    max_dropout: Fraction = 1 / 3
    max_colluding: Fraction = 0.05
    range: Positive = 16.0

    def __post_init__(self) -> None:
        if self.clip and self.noise_multiplier is None and self.epsilon is None:
            raise ValueError("clip alone is not private; give noise_multiplier, or epsilon and delta")
        if not self.clip and (key := self._first_given(_DIFFERENTIAL)):
            raise ValueError(f'{key} needs clip, the bound on an update: a norm, or "adaptive"')
        if not self.secure_aggregation and (key := self._first_given(_SECURE)):
            raise ValueError(f"{key} needs secure_aggregation = true")
        if self.clip and self._first_given(("range",)):
            raise ValueError("range follows from clip, so give only that")
        if self.max_dropout + self.max_colluding >= 1:
            raise ValueError("max_dropout and max_colluding must leave some clients, so add up to below 1")
        self._check_mechanism()

    @property
    def clips_updates(self) -> bool:
        """Whether the unit of privacy is a client, so that its whole update is clipped."""
        return bool(self.clip) and self.unit == "client"

    @property
    def has_limits(self) -> bool:
        return bool(self.max_participations) or self.min_separation > 1

    @property
    def devices_add_noise(self) -> bool:
        return self.local_noise or self.noise == "distributed" or self.unit == "example"

    @property
    def shows_only_sums(self) -> bool:
        """Whether the server sees nothing of one client, not even its scores."""
        return self.secure_aggregation

    @property
    def hides_clients(self) -> bool:
        """Whether the server is kept from learning a single client's loss."""
        return bool(self.clip or self.secure_aggregation)

    def _check_mechanism(self) -> None:
        chosen = {
            'unit = "example"': self.unit == "example",
            f'noise = "{self.noise}"': self.noise != "independent",
            "local_noise": self.local_noise,
        }
        if len(names := [name for name, is_set in chosen.items() if is_set]) > 1:
            raise ValueError(f"{names[0]} and {names[1]} are different mechanisms; choose one")
        if self.unit == "example" and self.clip and self.clip.kind != "fixed":
            raise ValueError('with unit = "example", clip is a fixed norm for each example\'s gradient')
        if self.noise == "distributed" and not self.secure_aggregation:
            raise ValueError('noise = "distributed" needs secure_aggregation = true, to hide each share')
        if self.blt and self.noise != "correlated":
            raise ValueError('blt belongs to noise = "correlated"')
        if self.statistics and self.statistics.noise_multiplier is None and self.epsilon is None:
            raise ValueError("statistics takes a share of epsilon; give that, or statistics.noise_multiplier")

    def _first_given(self, keys: tuple[str, ...]) -> str | None:
        defaults = dict(zip(self.__struct_fields__, self.__struct_defaults__, strict=True))
        return next((key for key in keys if getattr(self, key) != defaults[key]), None)
