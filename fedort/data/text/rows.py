"""Turns a table's rows into tokens, for a language model or for a classifier of texts or of words."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import IGNORED, Field, Signature
from fedort.data.dataset import Dataset
from fedort.data.formats.tables.frames import as_text
from fedort.data.formats.tables.table import Table
from fedort.data.schema.labels import Labels
from fedort.data.text import columns
from fedort.data.text.chat import END_OF_THOUGHT, Chat, Span, shared_start
from fedort.data.text.padding import Tokens, as_dataset, max_length
from fedort.data.text.tokenizer import Tokenizer, load_tokenizer


def written_out(chat: Chat, tokenizer: Tokenizer) -> tuple[str, list[Span]]:
    """A chat's text, and where its answers are. Without a template, a line break ends the prompt."""
    if tokenizer.chat:
        return tokenizer.chat.render(chat)
    (_, prompt), (_, response) = chat
    return f"{prompt}\n{response}", [(len(prompt) + 1, len(prompt) + 1 + len(response))]


def word_labels(table: Table, name: str) -> tuple[Labels, list[int]]:
    """The labels of all the rows' words, and how many each row has."""
    tags = columns.lists(table, name)
    owners = np.repeat(np.arange(len(tags)), counts := [len(row) for row in tags])
    flat = (as_text(tag) for row in tags for tag in row)
    return Labels.of(flat, lambda at, cause: table.error(int(owners[at]), name, cause)), counts


def has_text(table: Table, schema: Schema) -> Array:
    """Whether each row has something to learn from. Unless `missing` drops them, one without is refused."""
    name = schema.messages or schema.response or (schema.text or ("",))[0]
    cells: Sequence[Any] = columns.chats(table, name) if schema.messages else table.text(name)
    present = np.array([bool(cell) and cell != "[]" for cell in cells], bool)
    what = "text" if schema.text else "response"
    if not present.any():
        raise InputError(f"{table.source}: no row has any {what} in column {name}")
    if schema.missing == "refuse" and not present.all():
        others = f", nor have {(~present).sum() - 1:,} more" * int((~present).sum() > 1)
        cause = f'the row has no {what}{others}; fill that in, or set data.missing = "drop"'
        raise table.error(int(present.argmin()), name, cause)
    return present


class Tokenized:
    """Some rows of a table as a `dataset`, with a label for each token if the model wants that."""

    def __init__(self, table: Table, rows: Array, schema: Schema, signature: Signature) -> None:
        assert schema.tokenizer
        self._table, self._schema, self._rows = table, schema, rows.tolist()
        self._tokenizer, self._length = load_tokenizer(schema.tokenizer), max_length(schema, signature)
        self._cut = self._unanswered = self._tokens = 0
        if columns.is_generative(signature) or not schema.text:
            examples = self._to_continue()
        elif (target := columns.text_target(signature)) and target.per_token:
            examples = self._words(target)
        else:
            examples = self._to_classify()
        self.dataset: Dataset = as_dataset(examples, schema, signature, self._tokenizer.pad, table.source)
        if self._unanswered == len(rows):
            raise InputError(
                f"{table.source}: every prompt fills data.max_length, which is {self._length}; raise that"
            )

    @property
    def notes(self) -> list[str]:
        cut = f"rows cut to {self._length:,} tokens: {self._cut:,} of {len(self._rows):,}"
        cut += f", losing {self._tokens:,} tokens"
        lost = f". In {self._unanswered:,} of them no response is left, so raise data.max_length" * bool(
            self._unanswered
        )
        return [cut + lost] * bool(self._cut)

    def _texts(self) -> list[list[Any]]:
        return [self._of_rows(columns.strings(self._table, name)) for name in self._schema.text or ()]

    def _of_rows(self, cells: Sequence[Any]) -> list[Any]:
        return [cells[row] for row in self._rows]

    def _fits(self, count: int) -> bool:
        """Whether a row of so many tokens fits. One that does not is counted."""
        self._cut += count > self._length
        self._tokens += max(0, count - self._length)
        return count <= self._length

    def _to_classify(self) -> Iterator[Tokens]:
        first, *second = self._texts()
        texts = list(zip(first, *second, strict=True)) if second else first
        for text, whole in zip(texts, self._tokenizer.encode(texts), strict=True):
            fitted = (
                whole
                if self._fits(len(whole.ids))
                else next(self._tokenizer.encode([text], length=self._length))
            )
            yield Tokens(fitted.ids, types=fitted.type_ids)

    def _words(self, target: Field) -> Iterator[Tokens]:
        """Each word's label goes to its first token."""
        schema, table, (before, after) = self._schema, self._table, self._tokenizer.frame
        assert schema.text and schema.target
        words, room = columns.lists(table, schema.text[0]), max(1, self._length - len(before) - len(after))
        labels, counts = word_labels(table, schema.target[0])
        tags = np.split(labels.relabelled(schema.relabel).numbered(schema.classes, target), np.cumsum(counts))
        pieces_of = cache(lambda word: self._tokenizer.ids(word, special=False))
        for row in self._rows:
            if counts[row] != len(words[row]):
                raise table.error(
                    row, schema.target[0], f"it has {counts[row]} labels for {len(words[row])} words"
                )
            ids, marks = list[int](), list[int]()
            for word, tag in zip(words[row], tags[row].tolist(), strict=True):
                ids += (pieces := pieces_of(as_text(word)))
                marks += [tag, *[IGNORED] * len(pieces)][: len(pieces)]
            self._fits(len(before) + len(ids) + len(after))
            yield Tokens(
                [*before, *ids[:room], *after],
                [*[IGNORED] * len(before), *marks[:room], *[IGNORED] * len(after)],
            )

    def _to_continue(self) -> Iterator[Tokens]:
        tokenizer, is_chat = self._tokenizer, not self._schema.text and bool(self._tokenizer.chat)
        if self._schema.text:
            written = [(text, [(0, len(text))]) for text in map("\n".join, zip(*self._texts(), strict=True))]
        else:
            written = [
                self._written_out(row, chat) for row, chat in zip(self._rows, self._chats(), strict=True)
            ]
        before, after = (
            ([], []) if is_chat else (tokenizer.frame[0], [] if tokenizer.eos is None else [tokenizer.eos])
        )
        encodings = tokenizer.encode([text for text, _ in written], special=False)
        for (text, spans), encoding in zip(written, encodings, strict=True):
            own, labels = list(encoding.ids), [IGNORED] * len(encoding.ids)
            for start, end in spans:  # a token that reaches into an answer is part of it
                first = shared_start(tokenizer.ids(text[:start], special=False), own)
                last = (
                    len(own)
                    if end == len(text)
                    else shared_start(tokenizer.ids(text[:end], special=False), own)
                )
                labels[first:last] = own[first:last]
            ids, labels = [*before, *own, *after], [*[IGNORED] * len(before), *labels, *after]
            if not self._fits(len(ids)):
                self._unanswered += max(labels[1 : self._length]) == IGNORED
            yield Tokens(ids[: self._length], labels[: self._length])

    def _chats(self) -> list[Chat]:
        schema, table = self._schema, self._table
        if schema.messages:
            if not self._tokenizer.chat:
                raise InputError(
                    "data.messages needs a tokenizer with a chat template, as an instruction model has"
                )
            return self._of_rows(columns.chats(table, schema.messages))
        *parts, responses = (
            self._of_rows(columns.strings(table, n)) for n in (*(schema.prompt or ()), str(schema.response))
        )
        prompts = ("\n\n".join(filter(None, cells)) for cells in zip(*parts, strict=True))
        return [[("user", p), ("assistant", r)] for p, r in zip(prompts, responses, strict=True)]

    def _written_out(self, row: int, chat: Chat) -> tuple[str, list[Span]]:
        form, column = self._tokenizer.chat, str(self._schema.messages or self._schema.response)
        if form and form.reads_thoughts and any(END_OF_THOUGHT in content for _, content in chat):
            cause = f"the chat template rewrites an answer with {END_OF_THOUGHT}; write it out for data.text"
            raise self._table.error(row, column, cause)
        try:
            return written_out(chat, self._tokenizer)
        except KeyError:
            roles = listing((role for role, _ in chat), 8)
            cause = f"the chat template is not known to take the roles {roles}; user and assistant take turns"
            raise self._table.error(row, str(self._schema.messages or self._schema.response), cause) from None
