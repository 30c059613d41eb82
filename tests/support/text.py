"""A small tokenizer of characters and a few syllables, with a chat template, as Hugging Face saves one."""

import json
import string

import numpy as np
import onnx
from onnx import numpy_helper

SPECIAL = ["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("Ġ", "the")]
PIECES = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ", "Ċ"]
VOCABULARY = {token: at for at, token in enumerate([*SPECIAL, *PIECES, *map("".join, MERGES)])}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>\n{{ message.content | trim }}"
    "{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def write_tokenizer(folder, template=TEMPLATE, framed=False):
    """With `framed`, a text stands between <s> and </s>, as BERT's does between its marks."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    by_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    document = {
        "version": "1.0",
        "added_tokens": [{"id": at, "content": token} | flags for at, token in enumerate(SPECIAL)],
        "normalizer": None,
        "pre_tokenizer": by_bytes,
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
        if framed
        else None,
        "decoder": by_bytes,
        "model": {"type": "BPE", "vocab": VOCABULARY, "merges": MERGES},
    }
    config = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "chat_template": template}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(document))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    return folder


def spelled(ids):
    """The text of these tokens, without those that have no label."""
    tokens = list(VOCABULARY)
    return "".join(tokens[at] for at in ids if at >= 0).replace("Ġ", " ").replace("Ċ", "\n")


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_language_model(path, width=64, spare=0):
    """A model that adds the mean of the tokens so far to each one, with its embedding as its last layer.

    `spare` rows of a table that it looks into make it as large as wanted.
    """
    random, count = np.random.default_rng(0), len(VOCABULARY)
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, {count}] logits) {{
            one = Constant<value_int = 1>()  last = Constant<value_ints = [2]>()
            own = Gather("embed.weight", input_ids)  extra = Gather("spare.weight", input_ids)
            e = Add(own, extra)
            flags = Unsqueeze(attention_mask, last)  mask = Cast<to = 1>(flags)  real = Mul(e, mask)
            sums = CumSum(real, one)  counts = CumSum(mask, one)  means = Div(sums, counts)
            q = Transpose("mix.q_proj.weight")  mixed = MatMul(means, q)  a = Tanh(mixed)
            b = MatMul(a, "mix.out.weight")  h = Add(e, b)
            head = Transpose("embed.weight")  raw = MatMul(h, head)  logits = Add(raw, "head.bias")
        }}""")
    shapes = {"embed.weight": (count, width), "spare.weight": (count + spare, width), "head.bias": (count,)}
    for name, shape in (shapes | {"mix.q_proj.weight": (300, width), "mix.out.weight": (300, width)}).items():
        array = (random.random(shape, np.float32) - 0.5) * np.float32(0.6)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    onnx.save(model, path)
    return path
