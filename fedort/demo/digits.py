"""The handwritten digits that come with the package."""

from pathlib import Path

import numpy as np

from fedort.core.arrays import Array


def load_digits() -> tuple[Array, Array]:
    with np.load(Path(__file__).with_name("digits.npz")) as digits:
        return digits["images"] / np.float32(16), digits["labels"]
