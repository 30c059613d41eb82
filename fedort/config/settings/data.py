"""The [data] table."""

from typing import Any, ClassVar

from fedort.config.settings.base import REQUIRED, Choice, Count, Fraction, Positive
from fedort.config.settings.schema import Schema
from fedort.config.settings.text_format import DecimalMark, Separator, TextFormat

BUILTIN_DATA = ("fashion-mnist",)


class Partition(Choice, frozen=True, kw_only=True):
    """How a simulation splits one data set among its clients."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "iid": {},
        "dirichlet": {"alpha": 0.5, "balance": False, "min_size": 1, "top_up": False},
        "shards": {"per_client": 2},
        "labels": {"per_client": 2},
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


class DataSettings(Schema, frozen=True, kw_only=True, omit_defaults=False):
    """Where the data is, how it was saved and how it is split, together with the schema."""

    train: str | None = None
    test: str | None = None
    root: str | None = None
    clients: Count | None = None
    partition: Partition = Partition()
    holdout: Fraction = 0.0
    encoding: str | None = None
    separator: Separator | None = None
    decimal: DecimalMark | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.text_format  # which checks the encoding's name
        if self.standardize and (self.mean or self.std):
            raise ValueError("standardize measures mean and std, so give either it or them")

    @classmethod
    def bare_key(cls, value: object) -> str:
        return "train"

    @property
    def text_format(self) -> TextFormat:
        return TextFormat(encoding=self.encoding, separator=self.separator, decimal=self.decimal)

    @property
    def schema(self) -> Schema:
        """The keys that devices are sent."""
        return Schema(**{key: getattr(self, key) for key in Schema.__struct_fields__})
