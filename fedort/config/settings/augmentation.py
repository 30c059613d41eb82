"""The entries of `data.augment`."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fedort.config.settings.base import Choice, Pixels, Positive, Proportion

Angle = Annotated[float, Meta(ge=-360, le=360)]


class Augmentation(Choice, frozen=True, kw_only=True, omit_defaults=True):
    """One random change to each training example. Its keys have torchvision's names, where that has any."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "crop": {"padding": 4, "padding_mode": "constant", "p": 1.0},
        "flip": {"direction": "horizontal", "p": 0.5},
        "rotation": {"degrees": (15.0,), "interpolation": "nearest", "p": 1.0},
        "cutout": {"size": None, "p": 1.0},
        "noise": {"sigma": 0.1, "clip": False, "p": 1.0},
    }

    kind: str
    p: Proportion | None = None
    padding: Pixels | None = None
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] | None = None
    direction: Literal["horizontal", "vertical"] | None = None
    degrees: tuple[Angle, ...] | None = None
    interpolation: Literal["nearest", "bilinear"] | None = None
    size: Pixels | None = None
    sigma: Positive | None = None
    clip: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.degrees is not None and (len(self.degrees) not in (1, 2) or self.angles[0] > self.angles[1]):
            raise ValueError("degrees is the most to turn either way, such as 15, or [least, most]")

    @property
    def angles(self) -> tuple[float, float]:
        """The least and the most that a rotation turns by, in degrees anticlockwise."""
        degrees = self.degrees or (0.0,)
        return (-degrees[0] if len(degrees) == 1 else degrees[0]), degrees[-1]
