"""The [data] table."""

from typing import Any, ClassVar, Literal

from fedort.config.settings.base import REQUIRED, Choice, Count, Fraction, Names, Positive
from fedort.config.settings.schema import Schema
from fedort.config.settings.text_format import DecimalMark, Separator, TextFormat

BUILTIN_DATA = ("fashion-mnist",)


class Partition(Choice, frozen=True, kw_only=True):
    """How a simulation splits one data set among its clients."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "iid": {},
        "dirichlet": {"alpha": 0.5, "balance": False, "min_size": 1, "top_up": False, "bins": None},
        "shards": {"per_client": 2},
        "labels": {"per_client": 2, "bins": None},
        "quantity": {"alpha": 0.5, "min_size": 1},
        "column": {"column": REQUIRED},
    }

    kind: str = "iid"
    alpha: Positive | None = None
    balance: bool | None = None
    min_size: Count | None = None
    top_up: bool | None = None
    per_client: Count | None = None
    column: str | None = None
    bins: Count | None = None  # the quantiles that stand for classes, if the target is a quantity


class DataSettings(Schema, frozen=True, kw_only=True, omit_defaults=False):
    """Where the data is, how it was saved and how it is split, together with the schema."""

    train: str | None = None
    test: str | None = None
    site_test: str | None = None
    root: str | None = None
    clients: Count | None = None
    partition: Partition = Partition()
    holdout: Fraction = 0.0
    encoding: str | None = None
    separator: Separator | None = None
    decimal: DecimalMark | None = None
    sheet: str | Count | None = None
    header: bool | Count | None = None
    columns: Names | None = None
    plain_text: bool | None = None
    # Unset, these two depend on the model.
    standardize: Literal["site"] | bool | None = None
    standardize_target: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.text_format  # which checks the encoding's name
        if self.standardize and (self.mean or self.std):
            raise ValueError("standardize measures mean and std, so give either it or them")
        if self.standardize_target and (self.target_mean or self.target_std):
            raise ValueError(
                "standardize_target measures target_mean and target_std, so give either it or them"
            )
        if self.holdout and self.site_test:
            raise ValueError("holdout and site_test both give the sites data to evaluate on; give one")

    @classmethod
    def bare_key(cls, value: object) -> str:
        return "train"

    @property
    def text_format(self) -> TextFormat:
        keys = {key: getattr(self, key) for key in TextFormat.__struct_fields__}
        if self.tokenizer and self.plain_text is None:
            keys["plain_text"] = True
        return TextFormat(**keys)

    @property
    def schema(self) -> Schema:
        """The keys that devices are sent."""
        keys = {key: getattr(self, key) for key in Schema.__struct_fields__}
        if self.standardize is None:
            keys["standardize"] = self.missing == "mean" and not self.mean
        keys["standardize_target"] = bool(self.standardize_target)
        return Schema(**keys)
