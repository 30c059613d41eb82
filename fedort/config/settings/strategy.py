"""The [strategy] table."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from fedort.config.settings.base import REQUIRED, Amount, Choice, Count, Fraction, Names, Positive, Whole
from fedort.config.settings.training import LrSchedule
from fedort.config.user_code import is_reference

_PLAIN = {"server_lr": 1.0}
_ADAPTIVE = {"server_lr": 0.01, "beta1": 0.9, "beta2": 0.99, "tau": 1e-3}
_OWN = "module:function"


class StrategySettings(Choice, frozen=True, kw_only=True):
    """The federated algorithm and its hyperparameters."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "fedavg": _PLAIN,
        "fedprox": _PLAIN | {"mu": 0.01},
        "fedavgm": _PLAIN | {"momentum": 0.9},
        "fedadam": _ADAPTIVE,
        "fedyogi": _ADAPTIVE,
        "fedadagrad": _ADAPTIVE,
        "scaffold": _PLAIN,
        "fednova": _PLAIN,
        "median": _PLAIN,
        "trimmed-mean": _PLAIN | {"trim": 0.1},
        "krum": {**_PLAIN, "byzantine": REQUIRED, "keep": 1},
        "fedbuff": {**_PLAIN, "concurrency": None, "max_staleness": None},
        "feddyn": _PLAIN | {"alpha": 0.01},
        "ditto": _PLAIN | {"mu": 0.1},
        "moon": {**_PLAIN, "mu": 1.0, "temperature": 0.5, "layer": None},
        "fedsam": _PLAIN | {"rho": 0.05},
        "fedrep": _PLAIN | {"head_epochs": 1},
        "pfedme": _PLAIN | {"mu": 15.0, "inner_lr": 0.01, "inner_steps": 5},
        "mimelite": _PLAIN | {"momentum": 0.9},
        "qfedavg": _PLAIN | {"q": 1.0},
        _OWN: {"options": None},
    }

    name: str = "fedavg"
    personal: Names = ()
    server_lr: Amount | None = None
    mu: Amount | None = None
    momentum: Fraction | None = None
    beta1: Fraction | None = None
    beta2: Fraction | None = None
    tau: Positive | None = None
    trim: Annotated[float, Meta(ge=0, lt=0.5)] | None = None
    byzantine: Whole | None = None
    keep: Count | None = None
    concurrency: Count | None = None
    max_staleness: Whole | None = None
    options: dict[str, Any] | None = None
    schedule: LrSchedule | None = None  # of the server's step
    alpha: Positive | None = None
    temperature: Positive | None = None
    layer: str | None = None
    rho: Amount | None = None
    head_epochs: Count | None = None
    inner_lr: Positive | None = None
    inner_steps: Annotated[int, Meta(ge=1, le=50)] | None = None  # each is a copy of the model's graph
    q: Amount | None = None

    @classmethod
    def keys_of(cls, kind: str) -> dict[str, Any] | None:
        return cls.KINDS.get(_OWN if is_reference(kind) else kind)
