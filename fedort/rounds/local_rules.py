"""Local rules: how a strategy changes local training. They travel by name, so the set is closed."""

import msgspec

from fedort.config.settings.base import Amount
from fedort.core.arguments import refusal


class Proximal(msgspec.Struct, frozen=True, tag="proximal", forbid_unknown_fields=True):
    """FedProx: each local gradient gains μ(w − w_global). Li et al. 2020."""

    mu: Amount

    def __post_init__(self) -> None:
        try:
            msgspec.structs.force_setattr(self, "mu", float(self.mu))  # a NumPy number could not be sent
        except (TypeError, ValueError):
            raise refusal("Proximal", "mu", Amount, self.mu) from None


class ControlVariates(msgspec.Struct, frozen=True, tag="control-variates", forbid_unknown_fields=True):
    """SCAFFOLD: after each local step, w −= lr·(c − cᵢ). Karimireddy et al. 2020, option II."""


class NormalizedSteps(msgspec.Struct, frozen=True, tag="normalized-steps", forbid_unknown_fields=True):
    """FedNova: each Δ is divided by its step count, and their mean multiplied by the mean count.

    Wang et al. 2020.
    """

    @staticmethod
    def effective(steps: int, momentum: float) -> float:
        """The effective number of steps under momentum, which is the paper's ‖a‖₁."""
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


LocalRule = Proximal | ControlVariates | NormalizedSteps
