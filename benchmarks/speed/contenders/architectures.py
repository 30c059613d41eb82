"""fedort's built-in models as plain layers, for the contenders that must build them without it."""

from typing import NamedTuple


class Layer(NamedTuple):
    """A 5×5 convolution with ReLU and 2×2 max pooling, or a dense layer, with ReLU unless it is the last."""

    inputs: int
    outputs: int
    padding: int = 0


_TENFOLD = 1070  # the width at which the MLP has ten times its parameters

BUILT_IN = ("mlp", "lenet", "cnn")
CONVOLUTIONS = {"lenet": [Layer(1, 6), Layer(6, 16)], "cnn": [Layer(1, 32, 2), Layer(32, 64, 2)]}
DENSE = {
    "mlp": [Layer(784, 200), Layer(200, 200), Layer(200, 10)],
    "wide-mlp": [Layer(784, _TENFOLD), Layer(_TENFOLD, _TENFOLD), Layer(_TENFOLD, 10)],
    "lenet": [Layer(256, 120), Layer(120, 84), Layer(84, 10)],
    "cnn": [Layer(3136, 512), Layer(512, 10)],
}
