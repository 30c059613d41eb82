"""A model's scores beside the truth, with a row for each thing that it predicted."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.signature import IGNORED, Prediction


@dataclass(frozen=True)
class Predictions:
    """`scores` has a column for each class, label or value: logits, or quantities in the target's own units.

    `targets` has a class number for each row, or else the scores' shape. A risk's has the time and the event.
    A language model's scores are only its tokens' losses.
    """

    kind: str
    scores: Array
    targets: Array

    @classmethod
    def of(cls, what: Prediction, scores: Array, targets: Array, schema: Schema) -> Self:
        """From a batch, as the model gave and took it. Ignored labels are left out."""
        if what.kind == "tokens":
            return cls(what.kind, scores, targets[:, 1:][targets[:, 1:] != IGNORED])
        rows = as_rows(what, scores)
        if what.kind == "classes":
            labels = targets.ravel() if what.axis else (targets.ravel() > 0.5).astype(np.int64)
            known = (labels >= 0) & (labels < what.count)
            return cls(what.kind, *((rows, labels) if known.all() else (rows[known], labels[known])))
        truth = targets if what.kind == "risk" else as_rows(what, targets)
        if what.kind == "values":
            mean, std = np.array(schema.target_mean or 0.0), np.array(schema.target_std or 1.0)
            return cls(what.kind, rows * std + mean, truth * std + mean)
        return cls(what.kind, rows, truth > 0.5 if what.kind == "labels" else truth)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(
            parts[0].kind,
            *(np.concatenate(x) for x in zip(*((p.scores, p.targets) for p in parts), strict=True)),
        )

    @cached_property
    def truth(self) -> Array:
        """Whether each row has each class or label."""
        return (
            self.targets[:, None] == np.arange(self.scores.shape[1])
            if self.kind == "classes"
            else self.targets
        )

    @cached_property
    def log_probabilities(self) -> Array:
        scores = self.scores.astype(float)
        if self.kind == "labels":
            return np.asarray(-np.logaddexp(0, -scores))
        scores -= scores.max(1, keepdims=True)
        return np.asarray(scores - np.log(np.exp(scores).sum(1, keepdims=True)))

    @property
    def outputs(self) -> Array:
        """What a user expects to see: probabilities, or else the scores."""
        return np.exp(self.log_probabilities) if self.kind in ("classes", "labels") else self.scores

    @cached_property
    def one_against_rest(self) -> tuple[Array, Array]:
        """The log-odds and the truth of each class or label. Of two classes, only the second's."""
        scores = self.scores.astype(float)
        if self.kind == "labels":
            return scores, self.truth
        if scores.shape[1] == 2:
            return scores[:, 1:] - scores[:, :1], self.truth[:, 1:]
        odds, rows, best = self.log_probabilities.copy(), np.arange(len(scores)), scores.argmax(1)
        # The best class's probability may round to 1, so its odds come from the others' scores.
        top, scores[rows, best] = scores[rows, best], -np.inf
        odds -= np.log1p(-np.minimum(np.exp(odds), 0.5))
        odds[rows, best] = top - np.logaddexp.reduce(scores, axis=1)
        return odds, self.truth


def as_rows(what: Prediction, scores: Array) -> Array:
    """Scores with a row for each prediction. One logit for two classes becomes the second of two."""
    if what.axis:
        return np.moveaxis(scores, what.axis, -1).reshape(-1, what.count)
    column = scores.reshape(-1, 1)
    return np.hstack([np.zeros_like(column), column]) if what.kind == "classes" else column
