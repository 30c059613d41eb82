"""The [model] table."""

from typing import Any, Literal

from fedort.config.settings.base import Amount, Count, Fraction, Names, Positive, Proportion, Section
from fedort.config.user_code import is_reference

LOSS_KINDS = ("cross-entropy", "mse", "l1", "huber", "bce", "focal", "dice", "cox", "next-token")
REGRESSIONS = ("mse", "l1", "huber")
_OWNERS = {
    "class_axis": ("cross-entropy", "focal", "dice"),
    "class_weights": ("cross-entropy", "bce", "focal"),
    "label_smoothing": ("cross-entropy",),
    "ignore_index": ("cross-entropy", "focal", "dice"),
    "delta": ("huber",),
    "pos_weight": ("bce",),
    "gamma": ("focal",),
    "alpha": ("focal",),
    "smooth": ("dice",),
    "multilabel": ("focal", "dice"),
}

InputShape = tuple[Count, ...] | dict[str, tuple[Count, ...]]  # of one example: for every input, or by name
Pinned = bool | int | float | tuple[Any, ...]  # a number for the whole input, or nested lists


class Loss(Section, frozen=True, kw_only=True):
    """One term of the loss. Its kind is a built-in name, the path of a loss graph, or a Python function."""

    kind: str = "cross-entropy"
    output: str | None = None
    target: str = "target"
    weight: Amount = 1.0
    class_axis: int | None = None
    class_weights: tuple[Amount, ...] | None = None
    label_smoothing: Fraction = 0.0
    ignore_index: int | None = None
    delta: Positive = 1.0
    pos_weight: tuple[Amount, ...] | None = None
    gamma: Amount | None = None
    alpha: Proportion | None = None
    smooth: Positive | None = None
    multilabel: bool | None = None
    function: str | None = None  # Python in place of the formula. The kind still says what the targets are

    def __post_init__(self) -> None:
        defaults = dict(zip(self.__struct_fields__, self.__struct_defaults__, strict=True))
        for key, kinds in _OWNERS.items():
            if self.kind not in kinds and getattr(self, key) != defaults[key]:
                raise ValueError(f"{key} belongs to {' or '.join(kinds)}, not to {self.kind}")
        if self.class_weights and (self.pos_weight or self.alpha is not None):
            raise ValueError("class_weights and pos_weight or alpha both weigh the classes; give one")
        if self.function and not (is_reference(self.function) and self.kind in LOSS_KINDS):
            raise ValueError("function is file.py:name or module:name, beside a built-in kind")
        if self.function and self.kind == "next-token":
            raise ValueError("function does not go with next-token, which never has all the logits")
        if self.function and (
            self.class_weights or self.pos_weight or self.label_smoothing or self.ignore_index is not None
        ):
            raise ValueError(
                "function replaces the formula, so it must weigh, smooth or ignore labels itself"
            )

    @property
    def is_graph(self) -> bool:
        return self.kind not in LOSS_KINDS


class Head(Section, frozen=True, kw_only=True):
    """A new classifier to put on a pretrained model."""

    classes: Count
    output: str | None = None
    pool: Literal["mean", "first", "none"] | None = None
    mask: str | None = None

    def __post_init__(self) -> None:
        if self.mask and self.pool != "mean":
            raise ValueError('mask needs pool = "mean"')


class Lora(Section, frozen=True, kw_only=True):
    """Low-rank adapters (LoRA), and the weights that get them."""

    rank: Count = 8
    alpha: Positive | None = None
    targets: Names = ("*",)
    dropout: Fraction = 0.0
    freeze_a: bool = False


class ModelSettings(Section, frozen=True, kw_only=True):
    """The model, its loss, and which weights train.

    Unset keys stay None, so that only the stated ones are compared with a prepared bundle's.
    """

    path: str | None = None
    name: Literal["mlp", "linear", "lenet", "cnn", "resnet20", "resnet18-gn", "char-lstm"] | None = None
    input_shape: InputShape | None = None
    inputs: dict[str, Pinned] | None = None
    classes: Count | None = None
    widths: tuple[Count, ...] | None = None
    loss: tuple[Loss, ...] | None = None
    class_axis: int | None = None
    batch_norm: Literal["train", "frozen"] | None = None
    random: Literal["always", "training"] | None = None
    train: Names | None = None
    freeze: Names | None = None
    tie: tuple[Names, ...] | None = None
    untie: Names | None = None
    masks: str | None = None
    head: Head | None = None
    reinitialize: Names | None = None
    lora: Lora | None = None
    frozen_dtype: Literal["float32", "bfloat16", "float16", "int8"] | None = None
    expose: Names | None = None

    def __post_init__(self) -> None:
        if (self.path is None) == (self.name is None):
            raise ValueError("give either path (an ONNX file or a bundle) or name (a built-in model)")
        if self.classes and not self.name:
            raise ValueError("classes sizes a built-in model; to give your own a new classifier, set head")
        if self.name and (isinstance(self.input_shape, dict) or self.inputs):
            raise ValueError(
                "a built-in model has one input, so it takes input_shape as a list, and no inputs"
            )
        if self.widths is not None and self.name != "mlp":
            raise ValueError('widths sizes the hidden layers of name = "mlp"')
        if self.loss == ():
            raise ValueError("loss needs at least one term")
