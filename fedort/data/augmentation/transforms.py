"""The random transforms, each on a whole batch, with a draw for each example.

A batch of pictures has five axes: example, leading channel, row, column and trailing channel. One of the
channel axes has size one, so every layout takes this form without a copy. No transform writes to its input.
"""

import math
from functools import cache
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fedort.core.arrays import Array

_QUANTILES = 2**16


class Draws:
    """Random numbers made from raw bits, since only those stay the same between NumPy's versions."""

    def __init__(self, seed: int) -> None:
        self._raw = np.random.PCG64(seed).random_raw

    def uniform(self, count: int) -> Array:
        """Numbers from [0, 1)."""
        return (self._raw(count) >> 11) * 2.0**-53

    def below(self, limit: int, count: int) -> Array:
        """Whole numbers from 0 to `limit` − 1."""
        return (self._raw(count) % limit).astype(np.intp)

    def normal(self, count: int) -> Array:
        """Standard normal numbers. They are looked up, since NumPy's logarithm differs between processors."""
        return _quantiles().take(self._raw(-(-count // 4)).astype("<u8", copy=False).view("<u2")[:count])


def crop(pictures: Array, draws: Draws, padding: int, mode: Any, black: Array) -> Array:
    """Pad each side, and cut out a picture of the first size at a random place."""
    count, places = len(pictures), 2 * padding + 1
    if mode == "constant":
        padded = _framed(pictures, padding, black)
    else:
        padded = np.pad(pictures, [(0, 0), (0, 0), (padding, padding), (padding, padding), (0, 0)], mode)
    steps = padded.strides
    windows = as_strided(padded, (places, places, *pictures.shape), (*steps[2:4], *steps), writeable=False)
    return windows[draws.below(places, count), draws.below(places, count), np.arange(count)]


def flip(pictures: Array, direction: str | None) -> Array:
    """Mirror every picture."""
    return pictures[:, :, ::-1] if direction == "vertical" else pictures[:, :, :, ::-1]


def rotate(pictures: Array, draws: Draws, angles: tuple[float, float], smooth: bool, black: Array) -> Array:
    """Turn each picture anticlockwise about its centre, by an angle from a range in degrees."""
    count, planes, height, width, depth = pictures.shape
    turns = np.radians(angles[0] + (angles[1] - angles[0]) * draws.uniform(count)).tolist()
    # Rounding to float32 hides the last bit, in which the systems' sines differ.
    cos, sin = (
        np.array([f(turn) for turn in turns], np.float32)[:, None, None] for f in (math.cos, math.sin)
    )
    y, x = (np.arange(size, dtype=np.float32) - (size - 1) / 2 for size in (height, width))
    # Where each pixel comes from, within a black frame that stands for all that lies outside.
    frame = 1 + smooth
    rows = (cos * y[:, None] + (height - 1) / 2 + sin * x).clip(-1, height)
    columns = ((width - 1) / 2 - sin * y[:, None] + cos * x).clip(-1, width)
    pixels, line = _framed(pictures, frame, black).reshape(-1, depth), width + 2 * frame
    origins = np.arange(count * planes) * ((height + 2 * frame) * line) + frame * (line + 1)
    top, left = map(np.floor if smooth else np.rint, (rows, columns))
    at = origins.reshape(count, planes, 1, 1) + (top.astype(np.intp) * line + left.astype(np.intp))[:, None]
    if not smooth:
        return np.asarray(pixels.take(at, axis=0))
    down, across = (share[:, None, :, :, None] for share in (rows - top, columns - left))
    upper, lower = (
        pixels[start:].take(at, axis=0) * (1 - across) + pixels[start + 1 :].take(at, axis=0) * across
        for start in (0, line)
    )
    blend: Array = upper * (1 - down) + lower * down
    return blend if pictures.dtype.kind == "f" else np.rint(blend)


def cutout(pictures: Array, draws: Draws, size: int) -> Array:
    """Zero a square about a random pixel, which may overhang the edges (DeVries and Taylor, 2017)."""
    count, _, height, width, _ = pictures.shape

    def span(length: int) -> Array:
        offsets = np.arange(length) - (draws.below(length, count) - size // 2)[:, None]
        return np.asarray((offsets >= 0) & (offsets < size))

    square = span(height)[:, None, :, None, None] & span(width)[:, None, None, :, None]
    result = pictures.copy()
    np.copyto(result, pictures.dtype.type(0), where=square)
    return result


def noise(values: Array, draws: Draws, sigma: Array) -> Array:
    """Add Gaussian noise to every value."""
    return np.asarray(values + sigma * draws.normal(values.size).reshape(values.shape))


def _framed(pictures: Array, margin: int, black: Array) -> Array:
    count, planes, height, width, depth = pictures.shape
    one = np.empty((planes, height + 2 * margin, width + 2 * margin, depth), pictures.dtype)
    one[...] = black
    framed = np.repeat(one[None], count, axis=0)
    framed[:, :, margin:-margin, margin:-margin] = pictures
    return framed


@cache
def _quantiles() -> Array:
    levels = (np.arange(_QUANTILES // 2) + 0.5) / _QUANTILES
    lower = np.array(list(map(NormalDist().inv_cdf, levels.tolist())), np.float32)
    return np.concatenate([lower, -lower[::-1]])
