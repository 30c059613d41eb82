"""Which of a table's columns hold its text, and their cells as strings, words or chats."""

import ast
import json
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from fedort.config.settings import Schema
from fedort.core.errors import InputError, listing
from fedort.core.signature import Field, Signature
from fedort.data.formats.tables.frames import SEPARATE_TARGET, as_text
from fedort.data.formats.tables.table import USUAL_TARGETS, Table
from fedort.data.names import quoted
from fedort.data.schema.labels import is_missing
from fedort.data.text.chat import Chat

_MESSAGES = ("messages", "conversations", "conversation")
_PROMPTS, _CONTEXTS = ("prompt", "instruction", "question", "input"), ("input", "context")
_RESPONSES = ("response", "completion", "output", "answer")
_TEXTS = ("text", "sentence", "content", "body", "review", "tokens", "words")
_PAIRS = (("sentence1", "sentence2"), ("premise", "hypothesis"), ("question1", "question2"))
_TAGS = ("ner_tags", "tags", "pos_tags")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}  # as ShareGPT and Gemini have them


def text_target(signature: Signature) -> Field | None:
    return next((field for field in signature if field.target), None)


def is_generative(signature: Signature) -> bool:
    """Whether the model's target is the text itself."""
    return any(field.shifted for field in signature)


def with_text_columns(
    schema: Schema, signature: Signature, table: Table, spared: str | None = None
) -> Schema:
    """The schema with the columns of the text and of any labels. Unset ones go by their usual names."""

    def first(names: tuple[str, ...]) -> str | None:
        return next((table.heading(name) for name in names if name in table), None)

    has_labels = schema.target or any(name in table for name in (*USUAL_TARGETS, *_TAGS))
    generates = is_generative(signature) if signature else not has_labels  # without a model, the table tells
    if SEPARATE_TARGET in table:
        schema = replace(schema, target=(SEPARATE_TARGET,))
    elif not (generates or schema.target) and (text_target(signature) or not signature):
        if not (target := first((*USUAL_TARGETS, *_TAGS))):
            raise InputError(
                f"{table.source}: set data.target to the labels' column, of {listing(table.headings)}"
            )
        schema = replace(schema, target=(target,))
    if text_target(signature) and not generates and (schema.prompt or schema.messages):
        raise InputError(
            'data.prompt and data.messages need model.loss = "next-token"; otherwise set data.text'
        )
    if schema.text or schema.prompt or schema.messages:
        return schema
    if generates and (messages := first(_MESSAGES)):
        return replace(schema, messages=messages)
    if generates and (prompt := first(_PROMPTS)) and (response := first(_RESPONSES)):
        parts = dict.fromkeys(filter(None, [prompt, first(_CONTEXTS)]))
        return replace(schema, prompt=tuple(parts), response=response)
    taken = {table.heading(n) for n in (*(schema.target or ()), *schema.ignore, spared) if n and n in table}
    spare = [heading for heading in table.headings if heading not in taken]
    pair = next((pair for pair in _PAIRS if not generates and all(name in table for name in pair)), None)
    if text := pair or tuple(filter(None, [first(_TEXTS)])) or tuple(spare if len(spare) == 1 else ()):
        return replace(schema, text=text)
    others = ", or data.prompt and data.response, or data.messages" * generates
    raise InputError(f"{table.source}: set data.text{others}; its columns are {listing(table.headings, 16)}")


def strings(table: Table, name: str) -> list[str]:
    if table.holds_lists(name):
        raise table.error(0, name, "the cell is a list, and not text")
    return [_content(cell) for cell in table.objects(name)]


def lists(table: Table, name: str) -> list[list[Any]]:
    """A column of lists. In a text table they are JSON or Python, or else words between spaces."""
    return [_as_list(cell) for cell in table.objects(name)]


def chats(table: Table, name: str) -> list[Chat]:
    """Each row's messages, up to its last answer."""
    found = []
    for row, messages in enumerate(lists(table, name)):
        chat = []
        for message in messages:
            if not (isinstance(message, dict) and (role := message.get("role") or message.get("from"))):
                raise table.error(
                    row,
                    name,
                    f'{quoted(str(message))} is no message, such as {{"role": "user", "content": "Hi"}}',
                )
            role = str(role).strip().lower()
            chat.append((_ROLES.get(role, role), _content(message.get("content") or message.get("value"))))
        answers = [at for at, (role, content) in enumerate(chat) if role == "assistant" and content.strip()]
        found.append(chat[: max(answers, default=-1) + 1])
    return list(found)


def _content(value: Any) -> str:
    if isinstance(value, list):  # of parts
        value = "".join(
            str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in value
        )
    return (value if isinstance(value, str) else as_text(value)).encode(errors="replace").decode()


def _as_list(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(cell))
    if isinstance(cell, list | tuple) or hasattr(cell, "__array__"):
        return list(cell)
    return [] if is_missing(text := as_text(cell)) else text.split()
