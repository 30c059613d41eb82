"""A tokenizer: as Hugging Face saves it, and packed into the one document that a bundle holds."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from fedort.core.errors import InputError
from fedort.core.extras import require
from fedort.data.text.chat import ChatFormat, compile_template

_MAIN, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_FILES = (_MAIN, _CONFIG, _TEMPLATE, "special_tokens_map.json")
_AT_ONCE = 1024  # texts


class Packed(msgspec.Struct, frozen=True, kw_only=True):
    """A device reads tokenizer.json and the other keys. The remaining `files` are only for exports."""

    format: int = 1
    files: dict[str, str]
    eos: str | None
    pad: str | None
    chat: ChatFormat | None
    has_template: bool


class Tokenizer:
    """The `tokenizers` library's, with the tokens that end and pad a row, and any format of chats."""

    def __init__(self, content: str) -> None:
        self.digest = hashlib.sha256(content.encode()).hexdigest()
        try:
            self._packed = msgspec.json.decode(content, type=Packed)
        except msgspec.DecodeError as error:
            raise InputError(
                f"data.tokenizer: this fedort cannot read it ({error}); upgrade fedort"
            ) from None
        self._cutting_at = lru_cache(maxsize=2)(self._load)
        self._core = self._load(None)
        self.eos: int | None = self._core.token_to_id(self._packed.eos) if self._packed.eos else None
        self.pad: int = (self._packed.pad and self._core.token_to_id(self._packed.pad)) or 0

    @property
    def chat(self) -> ChatFormat | None:
        if self._packed.has_template and not self._packed.chat:
            raise InputError(
                "data.tokenizer: its chat template does more than put marks between messages; "
                "write each chat out into a column, and name that in data.text"
            )
        return self._packed.chat

    def encode(
        self, texts: Sequence[Any], *, special: bool = True, length: int | None = None
    ) -> Iterator[Any]:
        """The `ids` and `type_ids` of strings or of pairs. Cutting to a `length` keeps special tokens."""
        core = self._cutting_at(length) if length else self._core
        for at in range(0, len(texts), _AT_ONCE):
            yield from core.encode_batch(list(texts[at : at + _AT_ONCE]), add_special_tokens=special)

    def ids(self, text: str, special: bool = True) -> list[int]:
        return list(self._core.encode(text, add_special_tokens=special).ids)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and after it."""
        whole, bare = self.ids("a"), self.ids("a", special=False)
        start = whole.index(bare[0])
        return whole[:start], whole[start + len(bare) :]

    def decode(self, ids: list[int], special: bool = False) -> str:
        return str(self._core.decode(ids, skip_special_tokens=not special))

    def _load(self, length: int | None) -> Any:
        """Only what the library's versions before and after 1.0 share is used, which leaves out offsets."""
        library = require("tokenizers", "text", "text as data")
        cut = {"max_length": length, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        try:
            settings = json.loads(self._packed.files[_MAIN]) | {"padding": None, "truncation": length and cut}
            core = library.Tokenizer.from_str(json.dumps(settings))
            return core.compile() if hasattr(core, "compile") else core
        except Exception as error:  # the library's errors share no narrower base
            raise InputError(f"data.tokenizer: its {_MAIN} cannot be read: {error}") from None


def packed(place: str) -> str:
    """The document for `data.tokenizer`. Only a path on this machine ever has its chat template rendered."""
    if place.startswith("{"):
        return place
    path = Path(place)
    folder, main = (path, path / _MAIN) if path.is_dir() else (path.parent, path)
    if not main.is_file():
        raise InputError(
            f"{main}: there is no such tokenizer; save one with save_pretrained, or run fedort import"
        )
    paths = {name: folder / name for name in _FILES if (folder / name).is_file()} | {_MAIN: main}
    try:
        return _pack(tuple((name, path.read_text(encoding="utf-8-sig")) for name, path in paths.items()))
    except (ValueError, AttributeError, LookupError, TypeError) as error:
        raise InputError(f"{folder}: the tokenizer's files are damaged: {error}") from None


def load_tokenizer(place: str) -> Tokenizer:
    return _loaded(packed(place))


_loaded = lru_cache(maxsize=2)(Tokenizer)


@lru_cache(maxsize=2)
def _pack(named: tuple[tuple[str, str], ...]) -> str:
    files = dict(named)
    config = json.loads(files.get("special_tokens_map.json", "{}")) | json.loads(files.get(_CONFIG, "{}"))
    tokens = {
        key: token["content"] if isinstance(token, dict) else token
        for key, token in config.items()
        if key.endswith("_token") and isinstance(token, str | dict)
    }
    template = files.get(_TEMPLATE) or config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    document = Packed(
        files=files,
        eos=tokens.get("eos_token"),
        pad=tokens.get("pad_token") or tokens.get("eos_token"),
        chat=compile_template(template, tokens) if template else None,
        has_template=bool(template),
    )
    return msgspec.json.encode(document).decode()
