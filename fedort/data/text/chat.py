"""A chat template as plain strings to put between messages, so that a device never runs a template.

The machine with the user's tokenizer renders some made-up chats, and keeps what stood between the messages.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from itertools import pairwise
from typing import Any, NoReturn

import msgspec

from fedort.core.errors import InputError
from fedort.core.extras import require

Chat = Sequence[tuple[str, str]]  # each message's role and content
Span = tuple[int, int]

END_OF_THOUGHT = "</think>"
_TURN = ("user", "assistant")
_PROBES = [(*start, *_TURN * turns) for turns in (1, 2, 3) for start in ((), ("system",))]
_MARK = "\ue000"  # a character of private use, which no template has
_DAY = date(2024, 7, 26)  # a template that asks for today's would make a run depend on it


class ChatFormat(msgspec.Struct, frozen=True):
    """What stands between two messages, by their roles. `stripped` roles lose their outer spaces."""

    joints: dict[str, str]
    stripped: list[str]
    reads_thoughts: bool = False  # whether the template rewrites an answer that holds a model's reasoning

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The chat, and where each answer is with its closing mark. Raises KeyError for an unknown order."""
        keys = list(_joint_keys([role for role, _ in chat]))
        text, spans, closing = self.joints[keys[0]], [], self.joints["assistant, end"].rstrip()
        for (role, content), key in zip(chat, keys[1:], strict=True):
            start, text = len(text), text + (content.strip() if role in self.stripped else content)
            if role == "assistant":
                spans.append((start, len(text) + shared_start(closing, self.joints[key])))
            text += self.joints[key]
        return text, spans


def shared_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    return next(
        (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other))
    )


def compile_template(template: str, special_tokens: Mapping[str, str]) -> ChatFormat | None:
    """The format of those kinds of chat that the template writes out in this way, if there are any."""
    render, found = _renderer(template, special_tokens), ChatFormat({}, [])
    for roles in _PROBES:
        bare, spaced = ([(role, f"{gap}{_MARK}{gap}") for role in roles] for gap in ("", " "))
        try:
            joints, with_spaces = render(bare).split(_MARK), render(spaced).split(_MARK)
            own = dict(zip(_joint_keys(roles), joints, strict=True))
        except Exception:  # a template may refuse some roles, in any way that it likes
            continue
        stripped = [
            role for at, role in enumerate(roles) if not with_spaces[at + 1].startswith(f" {joints[at + 1]}")
        ]
        trial = ChatFormat(own | found.joints, sorted({*found.stripped, *stripped}))
        numbered = [(role, f"{content}{at}{content}") for at, (role, content) in enumerate(bare)]
        if all(trial.render(chat)[0] == render(chat) for chat in (spaced, numbered)):
            found = trial
        elif len(roles) > len(_TURN) + 1:  # it has the joints of a longer chat, which would come out wrong
            wrong = "start, system" if roles[0] == "system" else "assistant, user"
            found = ChatFormat({k: v for k, v in found.joints.items() if k != wrong}, found.stripped)
    if not found.joints:
        return None
    thinking = [("user", "a"), ("assistant", f"<think>b{END_OF_THOUGHT}c")]
    chats = (thinking * turns for turns in range(1, 2 + ("assistant, user" in found.joints)))
    with suppress(Exception):  # as above
        if all(found.render(chat)[0] == render(chat) for chat in chats):
            return found
    return ChatFormat(found.joints, found.stripped, reads_thoughts=True)


def _joint_keys(roles: Sequence[str]) -> Iterator[str]:
    """Templates may treat the last answer apart, as by giving it room to think."""
    for at, (before, after) in enumerate(pairwise(["start", *roles, "end"]), 1):
        yield f"{before}, {'last ' * (at == len(roles))}{after}"


def _renderer(template: str, special_tokens: Mapping[str, str]) -> Callable[[Chat], str]:
    sandbox = require("jinja2.sandbox", "text", "a chat template")

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    names: dict[str, Any] = {**special_tokens, "raise_exception": refuse, "strftime_now": _DAY.strftime}
    # The tags that mark answers for transformers become ones that do nothing.
    plain = re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})", lambda m: f"{m[1]}{m[2] or ''}with{m[3]}", template
    )
    try:
        compiled = environment.from_string(plain, names)
    except Exception as error:  # Jinja's own, or a recursion that is too deep
        raise InputError(f"the tokenizer's chat template is not valid: {error}") from None
    return lambda chat: str(
        compiled.render(messages=[{"role": r, "content": c} for r, c in chat], add_generation_prompt=False)
    )
