"""Sees the model's first input as a picture, and refuses the augmentations that do not suit the model."""

import math
from dataclasses import dataclass

import numpy as np

from fedort.config.settings import Augmentation, Schema
from fedort.core.errors import InputError, shape_text
from fedort.core.signature import Field, Signature
from fedort.data.schema.statistics import channel_axis

MOVING = ("crop", "flip", "rotation")  # the kinds that move pixels
_USUAL_CHANNELS = (1, 3, 4)

Shape = tuple[int | None, ...]


@dataclass(frozen=True)
class Canvas:
    """A picture's size and layout. A size is None where the model leaves it free."""

    height: int | None
    width: int | None
    channels: int | None = 1
    channels_first: bool = True

    @property
    def axes(self) -> tuple[int, ...]:
        """One picture's shape as the transforms take it, once every size is known."""
        assert self.height and self.width and self.channels
        around = (self.channels, 1) if self.channels_first else (1, self.channels)
        return around[0], self.height, self.width, around[1]


def canvas_of(schema: Schema, field: Field, shape: Shape) -> Canvas | None:
    """The picture that the field holds in an example of this shape, or None if it is none."""
    match shape, schema.image_size and (schema.image_size * 2)[:2]:
        case (channels, height, width), _ if channel_axis(schema, field.shape) == 0:
            canvas = Canvas(height, width, channels)
        case (height, width, channels), _:
            canvas = Canvas(height, width, channels, channels_first=False)
        case (height, width), _:
            canvas = Canvas(height, width)
        case (int(size),), (int(height), int(width)) if size % (height * width) == 0:
            canvas = Canvas(height, width, size // (height * width), schema.layout != "channels-last")
        case _:
            return None
    return None if 1 in (canvas.height, canvas.width) else canvas


def check_augment(schema: Schema, signature: Signature, shape: Shape | None = None) -> None:
    """Refuse any entry of `data.augment` that cannot be right. `shape` fills in the model's free sizes."""
    for entry in schema.augment:
        if cause := _fault(entry.resolved(), schema, signature, shape or signature[0].shape):
            raise InputError(f"data.augment: {entry.kind} {cause}")


def _fault(entry: Augmentation, schema: Schema, signature: Signature, shape: Shape) -> str | None:
    field = signature[0]
    canvas = canvas_of(schema, field, shape)
    takes = f"the model's first input, {field.name}, takes {shape_text(field.shape)}"
    if field.high is not None:
        return f"would change the model's first input, {field.name}, which holds indices; remove it"
    if entry.kind == "noise":
        if np.dtype(field.dtype).kind != "f":
            return f"needs real numbers, and the model's {field.name} takes {field.dtype}; remove it"
        if entry.clip and not canvas:
            return f"can only clip pictures, and {takes}; remove clip"
        return None
    if canvas is None:
        flat = ", or set data.image_size if that is a flattened picture" * (len(field.shape) == 1)
        return f"needs a picture, and {takes}; remove it{flat}"
    if len(field.shape) == 3 and not schema.layout and canvas.channels not in _USUAL_CHANNELS:
        return f"cannot tell which axis holds the channels, since {takes}; set data.layout"
    if canvas.height and canvas.width:
        sides, size = (canvas.height, canvas.width), f"{canvas.height} by {canvas.width}"
        if (entry.padding or 0) >= min(sides):
            return f"could lose the whole picture of {size}; make padding less than {min(sides)}"
        if (entry.size or 0) > max(sides):
            return f"is larger than the picture of {size}; make size at most {max(sides)}"
    for other in signature[1:] if entry.kind in MOVING else ():
        if _has_places(other, canvas):
            return (
                f"would move the picture and not the {'target' if other.target else 'input'} {other.name}, "
                f"of shape {shape_text(other.shape)}; keep to cutout and noise, or move both in a dataset's "
                "own __getitem__"
            )
    return None


def _has_places(field: Field, canvas: Canvas) -> bool:
    """Whether an array may refer to places in the picture, as a mask, a heat map or key points do."""
    sizes = [size for size in field.shape if size != 1]
    if len(sizes) == 1 and canvas.height and canvas.width and canvas.channels:
        return sizes[0] in (canvas.height * canvas.width, math.prod(canvas.axes))
    if len(sizes) == 2 and not field.target:  # which may as well be a series
        return all(
            size in (None, side) for size, side in zip(sizes, (canvas.height, canvas.width), strict=True)
        )
    return len(sizes) > 1
