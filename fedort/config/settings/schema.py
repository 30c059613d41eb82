"""The schema: the part of [data] that devices are sent."""

from typing import Annotated, Literal, Self

from msgspec import Meta
from msgspec.structs import replace

from fedort.config.settings.augmentation import Augmentation
from fedort.config.settings.base import Count, Names, Number, Pixels, Positive, Section, Whole

Label = str | bool | int | float


class Window(Section, frozen=True, kw_only=True, omit_defaults=True):
    """How a time series is cut into examples.

    Each has `length` rows, and its target `horizon` rows after their last.
    """

    length: Count
    horizon: Whole = 1
    steps: Count = 1  # how many rows of targets, from there on
    stride: Count = 1
    time: str | None = None  # the column to sort by
    series: str | None = None  # the column that tells one series from another


class Schema(Section, frozen=True, kw_only=True, omit_defaults=True):
    """How any site's data becomes the model's input: columns, classes, preprocessing and augmentation.

    Devices refuse a key that they do not know, and keys at their default are not sent.
    """

    target: Names | None = None
    features: Names | None = None
    ignore: Names = ()
    classes: tuple[Label, ...] | None = None
    relabel: dict[str, Label] | None = None
    categories: dict[str, tuple[Label, ...]] | None = None
    unseen: Literal["zeros", "other", "refuse"] = "zeros"
    window: Window | None = None
    missing: Literal["refuse", "drop", "mean"] | Number = "refuse"
    scale: Positive | None = None
    mean: tuple[Number, ...] | None = None
    std: tuple[Positive, ...] | None = None
    standardize: Literal["site"] | bool | None = False
    standardize_target: bool | None = False
    target_mean: tuple[Number, ...] | None = None
    target_std: tuple[Positive, ...] | None = None
    image_size: tuple[Pixels, ...] | None = None
    resize: Literal["stretch", "crop"] = "stretch"
    channels: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["channels-first", "channels-last"] | None = None
    augment: tuple[Augmentation, ...] = ()
    tokenizer: str | None = None  # a path. Where a bundle or an export supplies it, its JSON itself
    max_length: Annotated[int, Meta(ge=2, le=2**20)] | None = None
    text: Names | None = None
    prompt: Names | None = None
    response: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        for key in (
            "target",
            "features",
            "classes",
            "mean",
            "std",
            "target_mean",
            "target_std",
            "image_size",
            "text",
            "prompt",
        ):
            if getattr(self, key) == ():
                raise ValueError(f"{key} is an empty list; leave it out instead")
        if len(self.image_size or ()) > 2:
            raise ValueError("image_size is [height, width], or one number for a square")
        forms = [self.text, self.prompt or self.response, self.messages]
        if not self.tokenizer and (any(forms) or self.max_length):
            raise ValueError("text needs data.tokenizer: a tokenizer.json, or a folder with one")
        if sum(map(bool, forms)) > 1 or bool(self.prompt) != bool(self.response) or len(self.text or ()) > 2:
            raise ValueError("give text (a column, or two for pairs), or prompt and response, or messages")
        if self.missing == "mean" and self.standardize is False and not self.mean:
            raise ValueError('missing = "mean" needs standardize = true, or the means in mean')

    @property
    def measures_features(self) -> bool:
        """Whether `mean` and `std` have still to be measured across the clients."""
        return self.standardize is True and self.mean is None

    @property
    def measures_target(self) -> bool:
        return bool(self.standardize_target) and self.target_mean is None

    @property
    def awaits_statistics(self) -> bool:
        return self.measures_features or self.measures_target

    @property
    def preprocesses(self) -> bool:
        return bool(self.scale or self.mean or self.std or self.standardize)

    @property
    def scales_target(self) -> bool:
        return bool(self.target_mean or self.target_std or self.standardize_target)

    @property
    def columns_read(self) -> tuple[str, ...]:
        """The columns that it names as inputs and targets."""
        groups = self.features, self.text, self.prompt, (self.response, self.messages), self.target
        return tuple(name for group in groups for name in group or () if name)

    def portable(self) -> Self:
        """A copy to store or send. It says only that there is a tokenizer, which the bundle holds."""
        return replace(self, tokenizer="bundle") if self.tokenizer else self

    def unmeasured(self) -> Self:
        """A copy without the measured means and deviations."""
        copy = replace(self, mean=None, std=None) if self.standardize else self
        return replace(copy, target_mean=None, target_std=None) if self.standardize_target else copy

    def provisional(self) -> Self:
        """A copy with placeholder means, for trying a model before the statistics are known."""
        copy = replace(self, mean=(0.0,)) if self.measures_features else self
        return replace(copy, target_mean=(0.0,)) if self.measures_target else copy


PLAIN = Schema()  # takes arrays as they are
