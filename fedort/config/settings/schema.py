"""The schema: the part of [data] that devices are sent."""

from typing import Literal, Self

from msgspec.structs import replace

from fedort.config.settings.augmentation import Augmentation
from fedort.config.settings.base import Names, Number, Pixels, Positive, Section

Label = str | bool | int | float


class Schema(Section, frozen=True, kw_only=True, omit_defaults=True):
    """How any site's data becomes the model's input: columns, classes, preprocessing and augmentation.

    Devices refuse a key that they do not know, and keys at their default are not sent.
    """

    target: Names | None = None
    features: Names | None = None
    ignore: Names = ()
    classes: tuple[Label, ...] | None = None
    categories: dict[str, tuple[Label, ...]] | None = None
    missing: Literal["refuse", "drop", "mean"] | Number = "refuse"
    scale: Positive | None = None
    mean: tuple[Number, ...] | None = None
    std: tuple[Positive, ...] | None = None
    standardize: bool = False
    image_size: tuple[Pixels, ...] | None = None
    resize: Literal["stretch", "crop"] = "stretch"
    channels: Literal["rgb", "bgr"] = "rgb"
    layout: Literal["channels-first", "channels-last"] | None = None
    augment: tuple[Augmentation, ...] = ()

    def __post_init__(self) -> None:
        for key in ("target", "features", "classes", "mean", "std", "image_size"):
            if getattr(self, key) == ():
                raise ValueError(f"{key} is an empty list; leave it out instead")
        if len(self.image_size or ()) > 2:
            raise ValueError("image_size is [height, width], or one number for a square")
        if self.missing == "mean" and not (self.standardize or self.mean):
            raise ValueError('missing = "mean" needs standardize = true, or the means in mean')

    @property
    def awaits_statistics(self) -> bool:
        """Whether `mean` and `std` have still to be measured across the clients."""
        return self.standardize and self.mean is None

    @property
    def preprocesses(self) -> bool:
        return bool(self.scale or self.mean or self.std or self.standardize)

    def unmeasured(self) -> Self:
        """A copy without the measured `mean` and `std`."""
        return replace(self, mean=None, std=None) if self.standardize else self

    def provisional(self) -> Self:
        """A copy with a placeholder mean, for trying a model before the statistics are known."""
        return replace(self, mean=(0.0,)) if self.awaits_statistics else self


PLAIN = Schema()  # takes arrays as they are
