"""Text becomes the tokens and labels that it should, whichever way it was saved."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedort.config.settings import DataSettings
from fedort.core.errors import InputError
from fedort.core.signature import Field
from fedort.data.loading import gather
from fedort.data.schema.infer_schema import infer
from fedort.data.sources import read
from fedort.data.text.chat import _renderer, compile_template
from fedort.data.text.padding import trimmed
from fedort.data.text.tokenizer import load_tokenizer, packed
from tests.support.text import TEMPLATE, VOCABULARY, spelled, write_rows, write_tokenizer

INPUTS = (
    Field("input_ids", "int64", (None,), False, 0, len(VOCABULARY) - 1),
    Field("attention_mask", "int64", (None,)),
)
WRITER = (*INPUTS, Field("target", "int64", (None,), True, 0, len(VOCABULARY) - 1, -100, shifted=True))
CLASSIFIER = (*INPUTS, Field("token_type_ids", "int64", (None,)), Field("target", "int64", (), True, 0, 1))
TAGGER = (*INPUTS, Field("target", "int64", (None,), True, 0, 1, -100))
CHAT = [
    ("system", "Be brief."),
    ("user", "Hi"),
    ("assistant", " Yes? "),
    ("user", "Bye"),
    ("assistant", "So long"),
]
MESSAGES = [{"role": role, "content": content} for role, content in CHAT]


@pytest.fixture
def tokenized(tmp_path):
    def run(source, signature=WRITER, template=TEMPLATE, **keys):
        folder = write_tokenizer(tmp_path / "tokenizer", template, framed=signature is not WRITER)
        data = DataSettings(tokenizer=str(folder), **keys)
        source = write_rows(tmp_path / "rows.jsonl", source) if isinstance(source, list) else source
        examples = read(source, text_format=data.text_format)
        schema = infer(data.schema, signature, [examples], None)
        return trimmed(gather(examples, schema, signature, 0).take(slice(None)), schema, signature).arrays

    return run


def test_a_chat_has_a_loss_on_its_answers_and_their_ends(tokenized):
    arrays = tokenized([{"messages": [*MESSAGES, MESSAGES[1]]}, {"messages": MESSAGES[1:3]}])
    written = "<s><|system|>\nBe brief.</s>\n<|user|>\nHi</s>\n<|assistant|>\nYes?</s>\n"
    written += "<|user|>\nBye</s>\n<|assistant|>\nSo long</s>\n"
    assert spelled(arrays["input_ids"][0]) == written
    assert list(map(spelled, arrays["target"])) == ["Yes?</s>So long</s>", "Yes?</s>"]
    assert spelled(arrays["input_ids"][1][arrays["attention_mask"][1] == 0]).replace("<pad>", "") == ""
    assert arrays["attention_mask"][0].all()  # so the batch is no longer than its longest row


@pytest.mark.parametrize("form", ["csv", "parquet", "xlsx", "sharegpt", "frame"])
def test_chats_read_alike_from_any_table(tokenized, tmp_path, form):
    expected, frame = tokenized([{"messages": MESSAGES}]), pd.DataFrame({"Messages": [MESSAGES]})
    source = tmp_path / f"rows.{form}"
    if form == "sharegpt":
        names = {"user": "human", "assistant": "gpt", "system": "system"}
        source = [{"conversations": [{"from": names[role], "value": content} for role, content in CHAT]}]
    elif form == "frame":
        source = frame
    else:
        getattr(frame, {"xlsx": "to_excel"}.get(form, f"to_{form}"))(source, index=False)
    np.testing.assert_equal(dict(tokenized(source)), dict(expected))


def test_without_a_template_a_line_break_ends_the_prompt(tokenized):
    arrays = tokenized([{"instruction": "Add.", "input": "1 2", "output": "3"}], template=None)
    assert (spelled(arrays["input_ids"][0]), spelled(arrays["target"][0])) == ("Add.\n\n1 2\n3</s>", "3</s>")


def test_code_keeps_its_spaces(tokenized):
    arrays = tokenized([{"prompt": "def f():", "response": "    return 1\n"}], template=None)
    assert spelled(arrays["target"][0]) == "    return 1\n</s>"


def test_a_mark_after_the_last_turn_adds_no_label_to_the_others(tokenized):
    arrays = tokenized([{"messages": MESSAGES}], template=TEMPLATE + "<|system|>")
    assert spelled(arrays["target"][0]) == "Yes?</s>\nSo long</s>\n<|system|>"


def test_one_column_of_any_text(tokenized, tmp_path):
    texts = ['a; b; "c"', "two\nlines, 1", "3|4 5"]
    pd.DataFrame({"text": texts}).to_csv(tmp_path / "rows.csv", index=False)
    assert list(map(spelled, tokenized(tmp_path / "rows.csv")["target"])) == [f"{t}</s>" for t in texts]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_plain_text_is_cut_into_blocks_and_nothing_is_lost(tokenized, tmp_path, encoding):
    text = 'In the north, 1 2\n\n"Total\n' * 9 + "End"
    (tmp_path / "book.txt").write_text(text, encoding, newline="\r\n")
    arrays = tokenized(tmp_path / "book.txt", max_length=16)
    assert arrays["target"].shape[1] == 16 and "".join(map(spelled, arrays["target"])) == f"{text}</s>"


def test_what_is_cut_is_counted(tokenized, caplog):
    caplog.set_level(logging.INFO)
    rows = [{"prompt": "a" * n, "response": "bbbb"} for n in (1, 5, 9)]
    assert list(map(spelled, tokenized(rows, template=None, max_length=8)["target"])) == [
        "bbbb</s>",
        "bb",
        "",
    ]
    assert "rows cut to 8 tokens: 2 of 3, losing 10 tokens. In 1 of them no response is left" in caplog.text


def test_a_pair_keeps_its_marks_when_it_is_cut(tokenized):
    rows = [
        {"premise": "abcdefgh", "hypothesis": "xy", "label": "no"},
        {"premise": "a", "hypothesis": "z", "label": "yes"},
    ]
    arrays = tokenized(rows, CLASSIFIER, max_length=8)
    assert spelled(arrays["input_ids"][0]) == "<s>abc</s>xy</s>" and arrays["target"].tolist() == [0, 1]
    assert arrays["token_type_ids"][0].tolist() == [0] * 5 + [1] * 3


def test_a_word_s_label_goes_to_its_first_token(tokenized):
    arrays = tokenized([{"tokens": ["the", "Po"], "ner_tags": ["O", "RIVER"]}], TAGGER)
    assert spelled(arrays["input_ids"][0]) == "<s>thePo</s>" and arrays["target"].tolist() == [
        [-100, 0, 1, -100, -100]
    ]


@pytest.mark.parametrize(
    ("rows", "keys", "cause"),
    [
        (
            [{"prompt": "a", "response": "b"}, {"prompt": "c"}],
            {},
            'row 2, column response: the row has no response; .* = "drop"',
        ),
        (
            [{"messages": MESSAGES}, {"messages": MESSAGES[:2]}],
            {},
            "row 2, column messages: the row has no response",
        ),
        ([{"text": ""}, {"text": " "}], {"missing": "drop"}, "no row has any text in column text"),
        ([{"messages": ["Hi"]}], {}, "row 1, column messages: 'Hi' is no message"),
        ([{"messages": MESSAGES[2:]}], {}, "not known to take the roles assistant, user, assistant"),
        ([{"messages": MESSAGES}], {"template": None}, "needs a tokenizer with a chat template"),
        (
            [{"messages": MESSAGES}],
            {"template": "{{ messages | length }}"},
            "does more than put marks between",
        ),
        (
            [{"prompt": "a", "response": "<think>b</think>c"}],
            {"template": TEMPLATE.replace("content |", "content.split('</think>')[-1] |")},
            "rewrites an answer with </think>",
        ),
        ([{"a": "x", "b": "y"}], {}, "set data.text, or data.prompt and data.response, or data.messages"),
        (
            [{"prompt": "long enough", "response": "b"}],
            {"max_length": 4},
            "every prompt fills data.max_length",
        ),
        ([{"tokens": ["a"], "tags": ["O", "X"]}], {"signature": TAGGER}, "it has 2 labels for 1 words"),
    ],
)
def test_refusals(tokenized, rows, keys, cause):
    with pytest.raises(InputError, match=cause):
        tokenized(rows, **keys)


def test_rows_without_a_response_can_be_dropped(tokenized):
    assert len(tokenized([{"prompt": "a", "response": "b"}, {"prompt": "c"}], missing="drop")["target"]) == 1


TEMPLATES = {
    "plain": TEMPLATE,
    "a default system": "{% if messages[0].role != 'system' %}S:Help.\n{% endif %}" + TEMPLATE,
    "system within the first turn": (
        "{% set own = messages[0].role == 'system' %}{% for m in messages[own|int:] %}"
        "{% if m.role == 'user' %}[I] "
        "{% if loop.first and own %}<<{{ messages[0].content }}>>{% endif %}{{ m.content.strip() }} [/I]"
        "{% else %} {% generation %}{{ m.content }}</s>{% endgeneration %}{% endif %}{% endfor %}"
    ),
    "thought before the last answer": TEMPLATE.replace(
        "{{ message.content", "{% if loop.last %}<think>{% endif %}{{ message.content"
    ),
    "no system": "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}" + TEMPLATE,
    "system before the last turn": (
        "{% for m in messages if m.role != 'system' %}"
        "{% if loop.revindex == 2 and messages[0].role == 'system' %}"
        "{{ messages[0].content }}|{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}"
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_compiled_template_writes_what_the_template_does_or_declines(name):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    form, render = compile_template(TEMPLATES[name], tokens), _renderer(TEMPLATES[name], tokens)

    @given(
        st.booleans(), st.integers(1, 5), st.lists(st.text("ab \n{", min_size=1), min_size=11, max_size=11)
    )
    @settings(max_examples=20)
    def check(has_system, turns, contents):
        chat = list(zip(["system"] * has_system + ["user", "assistant"] * turns, contents, strict=False))
        if has_system and name in ("no system", "system before the last turn"):
            with pytest.raises(KeyError):
                form.render(chat)
        else:
            assert form.render(chat)[0] == render(chat)

    check()


def test_a_device_renders_no_template_that_it_is_sent(tmp_path, monkeypatch):
    document = json.loads(packed(str(write_tokenizer(tmp_path))))
    monkeypatch.setattr("fedort.data.text.chat._renderer", lambda *_: 1 / 0)
    assert load_tokenizer(json.dumps(document)).chat.render(CHAT)[0].endswith("So long</s>\n")
    assert load_tokenizer(json.dumps(document | {"chat": None, "has_template": False})).chat is None
