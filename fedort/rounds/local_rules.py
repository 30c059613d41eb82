"""Release 1's local rules, in the form in which they travel. `algorithms/release1.py` gives their meaning."""

import msgspec

from fedort.config.settings import LocalSettings
from fedort.config.settings.base import Amount
from fedort.core.arguments import refusal
from fedort.rounds.program import SENT

STEPS = SENT + "steps"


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


LocalRule = Proximal | ControlVariates | NormalizedSteps


def keeps_state(rule: LocalRule | None) -> bool:
    return isinstance(rule, ControlVariates)


def implied(rule: LocalRule | None, local: LocalSettings, examples: int) -> dict[str, float]:
    """What the rule's algorithm sends, where release 1 has the server work that out for itself."""
    if isinstance(rule, NormalizedSteps):
        return {STEPS: local.effective_steps(local.step_count(examples))}
    return {}
