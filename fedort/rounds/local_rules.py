"""How a strategy changes local training. These travel to devices by name, so they are a closed set."""

import msgspec

from fedort.config.settings.base import Amount
from fedort.core.arguments import refusal


class Proximal(msgspec.Struct, frozen=True, tag="proximal", forbid_unknown_fields=True):
    """Each local gradient gains μ(w − w_global). Li et al. 2020."""

    mu: Amount

    def __post_init__(self) -> None:
        try:
            msgspec.structs.force_setattr(self, "mu", float(self.mu))  # a NumPy number could not be sent
        except (TypeError, ValueError):
            raise refusal("Proximal", "mu", Amount, self.mu) from None


class ControlVariates(msgspec.Struct, frozen=True, tag="control-variates", forbid_unknown_fields=True):
    """After each local step, w −= lr·(c − cᵢ). Karimireddy et al. 2020, option II."""


class NormalizedSteps(msgspec.Struct, frozen=True, tag="normalized-steps", forbid_unknown_fields=True):
    """Each Δ is divided by its step count, and their mean multiplied by the mean count. Wang et al. 2020."""

    @staticmethod
    def effective(steps: int, momentum: float) -> float:
        """The paper's ‖a‖₁: how many gradients' worth a run of steps adds up to."""
        return (steps - momentum * (1 - momentum**steps) / (1 - momentum)) / (1 - momentum)


LocalRule = Proximal | ControlVariates | NormalizedSteps
