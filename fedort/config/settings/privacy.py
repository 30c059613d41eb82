"""The [privacy] table."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fedort.config.settings.base import Amount, Choice, Fraction, Positive, Section

_Open = Annotated[float, Meta(gt=0, lt=1)]
_Norm = Annotated[float, Meta(ge=1e-8, le=1e12)]

_DIFFERENTIAL = ("noise_multiplier", "epsilon", "delta", "sampling", "local_noise")
_SECURE = ("max_dropout", "max_colluding", "range")


class Clip(Choice, frozen=True, kw_only=True):
    """The bound on an update's L2 norm: fixed, or adapted to a quantile of the norms."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "fixed": {"norm": None},
        "adaptive": {"norm": 0.1, "quantile": 0.5, "lr": 0.2, "count_noise": None},
    }

    kind: str = "fixed"
    norm: _Norm | None = None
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


class PrivacySettings(Section, frozen=True, kw_only=True):
    """Differential privacy and secure aggregation."""

    clip: Clip | None = None
    noise_multiplier: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    epsilon: Annotated[float, Meta(ge=1e-3, le=1e6)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, lt=1)] = 1e-5
    sampling: Literal["none", "poisson"] = "none"
    local_noise: bool = False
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

    @property
    def hides_clients(self) -> bool:
        """Whether the server is kept from learning a single client's loss."""
        return bool(self.clip or self.secure_aggregation)

    def _first_given(self, keys: tuple[str, ...]) -> str | None:
        defaults = dict(zip(self.__struct_fields__, self.__struct_defaults__, strict=True))
        return next((key for key in keys if getattr(self, key) != defaults[key]), None)
