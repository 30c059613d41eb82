"""Converts a picture of any size, mode and rotation to the array that a model takes."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, shape_text
from fedort.core.extras import require
from fedort.core.signature import Field
from fedort.data.formats.unpacking import check_expansion
from fedort.data.schema.statistics import channel_axis

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF")  # not those that run other programs
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def is_picture(value: object) -> bool:
    """Whether a value is a Pillow image, without importing Pillow."""
    return hasattr(value, "getbands") and hasattr(value, "convert")


class Pixels:
    """The size, channels and layout of the pictures that a model's input and schema call for."""

    def __init__(self, schema: Schema, field: Field, source: str) -> None:
        shape, given = field.shape, schema.image_size and (schema.image_size * 2)[:2]
        first = channel_axis(schema, shape) == 0 and (len(shape) > 1 or schema.layout != "channels-last")
        sizes: tuple[int | None, ...] = given or (None, None)
        channels: int | None = 1
        if len(shape) == 3:
            channels, sizes = (shape[0], shape[1:]) if first else (shape[2], shape[:2])
        elif len(shape) == 2:
            sizes = shape
        elif len(shape) == 1 and given and shape[0]:
            channels = shape[0] // math.prod(given)
        height, width = given or sizes
        takes = f"the model takes {shape_text(shape)}"
        if height is None or width is None:
            raise InputError(f"{source}: {takes}, which gives pictures no size; set data.image_size")
        channels = 3 if channels is None else channels
        laid_out = (channels, height, width) if first else (height, width, channels)
        result = {1: (channels * height * width,), 2: (height, width)}.get(len(shape), laid_out)
        fits = len(result) == len(shape) and all(w in (None, h) for h, w in zip(result, shape, strict=True))
        if not fits or channels not in _MODES:
            raise InputError(
                f"{source}: {takes}, which is not a picture of {height} by {width} in 1, 3 or 4 channels"
            )
        self.height, self.width, self.channels = height, width, channels
        self.shape, self.channels_first, self.schema = result, first, schema
        self.unit = schema.scale is None and np.dtype(field.dtype).kind == "f"  # 0 to 1, and not to 255

    def read(self, path: Path) -> Array:
        """Decode a picture file, and convert it."""
        library = require("PIL.Image", "images", f"{path}: reading this")
        library.init()
        try:
            with warnings.catch_warnings(action="ignore"):  # of odd metadata, and of sizes that we check
                formats = [name for name in _FORMATS if name in library.OPEN]
                with library.open(path, formats=formats) as picture:
                    size = picture.width * picture.height * len(picture.getbands())
                    check_expansion(path, path.stat().st_size, size)
                    # A large JPEG decodes faster at a reduced size.
                    picture.draft(None, (4 * max(self.height, self.width),) * 2)
                    return self.convert(picture, path)
        except (InputError, MemoryError):
            raise
        except library.DecompressionBombError:
            limit = f"{2 * library.MAX_IMAGE_PIXELS:,} pixels"
            raise InputError(f"{path}: the picture has over {limit}, like a decompression bomb") from None
        except library.UnidentifiedImageError:
            raise InputError(
                f"{path}: not a picture, or a damaged one; use JPEG, PNG, TIFF or WebP"
            ) from None
        except Exception as error:  # each decoder fails in its own way
            raise InputError(
                f"{path}: the picture cannot be read: {getattr(error, 'strerror', 0) or error}"
            ) from None

    def convert(self, picture: Any, place: object) -> Array:
        """Convert a Pillow image. `place` names it in messages."""
        library = require("PIL.Image", "images", f"{place}: reading this")
        tools = require("PIL.ImageOps", "images", f"{place}: reading this")
        picture = tools.exif_transpose(picture)
        if picture.mode == "F" or picture.mode.startswith("I"):
            deep = np.asarray(picture)
            if picture.mode == "F" or not 0 <= deep.min() <= deep.max() < 2**16:
                raise InputError(
                    f"{place}: its pixels have no fixed range; save it with 8 or 16 bits, or as .npy"
                )
            picture = library.fromarray(deep / np.float32(257))  # Pillow's own conversion clips at 255
        elif self.channels < 4 and picture.has_transparency_data:
            white = library.new("RGBA", picture.size, "white")
            picture = library.alpha_composite(white, picture.convert("RGBA"))
        if picture.mode != "F":
            picture = picture.convert(_MODES[self.channels])
        resize = tools.fit if self.schema.resize == "crop" else library.Image.resize
        values = np.atleast_3d(resize(picture, (self.width, self.height), library.Resampling.BILINEAR))
        if values.shape[2] < self.channels:
            values = np.dstack([values, values, values, np.full_like(values, 255)][: self.channels])
        if self.schema.channels == "bgr" and self.channels > 1:
            values = values[..., [2, 1, 0, 3][: self.channels]]
        values = (values.transpose(2, 0, 1) if self.channels_first else values).astype(np.float32)
        return (values / np.float32(255) if self.unit else values.round()).reshape(self.shape)
