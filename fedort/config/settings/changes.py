"""The [[changes]] tables, which alter a run's course from some round on."""

from typing import Annotated

from msgspec import Meta

from fedort.config.settings.base import Amount, Count, Positive, Section, Whole

COHORT_KEYS = ("clients", "min_clients", "over_select", "deadline")


class Change(Section, frozen=True, kw_only=True, omit_defaults=True):
    """A new learning rate or cohort from `round` on, or weights that this round takes without training."""

    round: Count
    lr: Amount | None = None
    clients: Count | None = None
    min_clients: Count | None = None
    over_select: Annotated[float, Meta(ge=1, le=1000)] | None = None
    deadline: Positive | None = None
    back_to: Whole | None = None  # the round whose weights and state it takes
    extrapolate: Whole | None = None  # it repeats the mean step that has been taken since that round

    def __post_init__(self) -> None:
        if self.lr is None and self.source is None and not self.cohort:
            raise ValueError(f"round {self.round} changes nothing; give lr, back_to or a key of [round]")
        if self.back_to is not None and self.extrapolate is not None:
            raise ValueError("give back_to or extrapolate, not both")
        if self.back_to is not None and self.back_to >= self.round:
            raise ValueError(f"round {self.round} can go back only to an earlier one, not to {self.back_to}")
        if self.extrapolate is not None and self.extrapolate >= self.round - 1:
            raise ValueError(f"round {self.round} has no step since round {self.extrapolate} to repeat")

    @property
    def cohort(self) -> dict[str, float]:
        """The keys of [round] that it sets."""
        return {key: value for key in COHORT_KEYS if (value := getattr(self, key)) is not None}

    @property
    def source(self) -> int | None:
        """The earlier round whose checkpoint it needs, if it takes the place of training."""
        return self.extrapolate if self.back_to is None else self.back_to
