"""What a client does in a round, written as Python and traced into graphs. See docs/algorithms.md."""

from fedort.algorithms.algorithm import Algorithm
from fedort.algorithms.functions import cosine_similarity, cross_entropy, log_softmax, one_hot, softmax

__all__ = ["Algorithm", "cosine_similarity", "cross_entropy", "log_softmax", "one_hot", "softmax"]
