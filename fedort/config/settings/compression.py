"""The [compression] table."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from fedort.config.settings.base import Choice, Section


class Compression(Choice, frozen=True, kw_only=True, omit_defaults=True):
    """The codec for clients' updates."""

    KINDS: ClassVar[dict[str, dict[str, Any]]] = {
        "none": {},
        "fp16": {},
        "int8": {},
        "top-k": {"fraction": 0.01, "error_feedback": True},
    }

    kind: str = "none"
    fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    error_feedback: bool | None = None


UNCOMPRESSED = Compression()


class CompressionSettings(Section, frozen=True, kw_only=True):
    """How updates and models are compressed for transfer."""

    upload: Compression = UNCOMPRESSED
    download: Literal["none", "fp16"] = "none"
