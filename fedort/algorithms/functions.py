"""Functions that losses often need and NumPy lacks. They take traced values and arrays alike."""

from typing import Any

import numpy as np


def log_softmax(logits: Any, axis: int = -1) -> Any:
    """The logarithm of `softmax`, without its overflow."""
    shifted = logits - np.max(logits, axis, keepdims=True)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


def softmax(logits: Any, axis: int = -1) -> Any:
    """Probabilities from scores."""
    return np.exp(log_softmax(logits, axis))


def one_hot(labels: Any, classes: int) -> Any:
    """Class numbers as rows of zeros with a single one, along a new last axis."""
    return (labels[..., None] == np.arange(classes)).astype(np.float32)


def cross_entropy(logits: Any, labels: Any) -> Any:
    """Each example's loss, from scores along the last axis and class numbers."""
    return -np.take_along_axis(log_softmax(logits), labels[..., None], -1)[..., 0]


def cosine_similarity(a: Any, b: Any, axis: int = -1) -> Any:
    """The cosine of the angle between a and b along an axis. Each norm is at least 1e-8, as in PyTorch."""
    a, b = (x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-8) for x in (a, b))
    return np.sum(a * b, axis)
