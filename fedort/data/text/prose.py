"""A file of plain text, cut into blocks of tokens for a language model."""

from collections.abc import Mapping
from pathlib import Path

from fedort.config.settings import Schema, TextFormat
from fedort.core.arrays import Array
from fedort.core.encodings import detect_encoding, is_garbled
from fedort.core.errors import InputError
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.formats.unpacking import open_unpacked
from fedort.data.text.columns import is_generative
from fedort.data.text.padding import Tokens, as_dataset, max_length
from fedort.data.text.tokenizer import load_tokenizer

_PASSAGE = 2**16  # characters to tokenize at a time, since an encoding is far larger than its text


class ProseExamples(Examples):
    """Each example is the next `max_length` tokens. Nothing is left out."""

    def __init__(self, path: Path, stated: TextFormat) -> None:
        with open_unpacked(path) as file:
            content = file.read()
        try:
            encoding = stated.encoding or detect_encoding(content)
            text = content.decode(encoding)
            if not stated.encoding and is_garbled(content, encoding):
                raise UnicodeError
        except UnicodeError:
            raise InputError(
                f"{path}: this is not text in {stated.encoding or 'UTF-8'}; set data.encoding"
            ) from None
        self._text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").strip()
        self.source, self.form = str(path), f"plain text in {encoding}"
        if not self._text:
            raise InputError(f"{path}: the file has no text")

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        if not (schema.tokenizer and is_generative(signature)):
            raise InputError(
                f'{self.source}: plain text needs data.tokenizer and model.loss = "next-token". '
                "If it is a table, set data.plain_text = false"
            )
        tokenizer, length = load_tokenizer(schema.tokenizer), max_length(schema, signature)
        ids, start = list(tokenizer.frame[0]), 0
        while start < len(self._text):
            end = self._text.find("\n", start + _PASSAGE) + 1 or len(self._text)
            ids += tokenizer.ids(self._text[start:end], special=False)
            start = end
        ids += [] if tokenizer.eos is None else [tokenizer.eos]
        blocks = (ids[at : at + length] for at in range(0, max(1, len(ids) - 1), length))
        return as_dataset(
            (Tokens(block, block) for block in blocks), schema, signature, tokenizer.pad, self.source
        )

    def labels(self, schema: Schema, signature: Signature) -> None:
        return None

    def count(self, schema: Schema) -> int:
        raise InputError(
            f"{self.source}: plain text has no rows to deal out; cut the file itself into one for each site"
        )

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        self.count(schema)
