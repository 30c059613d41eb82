"""Synthetic data, so that the app has nothing to download."""

import numpy as np


def spirals(client: int) -> tuple[np.ndarray, np.ndarray]:
    """Points on three intertwined arms, and the arm that each lies on."""
    random = np.random.default_rng(client)
    arm, radius = random.integers(3, size=500), random.uniform(0.2, 2, 500)
    angle = 2 * np.pi * arm / 3 + 2 * radius + random.normal(0, 0.2, 500)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1).astype(np.float32), arm
