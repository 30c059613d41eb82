"""Tiny models of Hugging Face's architectures, saved as the hub has them."""

import json

import torch
import transformers as hf

from tests.support.text import TEMPLATE, VOCABULARY, write_tokenizer

TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
CALM = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
KINDS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(
            **TOKENS,
            n_embd=16,
            n_layer=1,
            n_head=2,
            n_positions=80,
            resid_pdrop=0.0,
            embd_pdrop=0.0,
            attn_pdrop=0.0,
            initializer_range=0.3,
        )
    ),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(
            **TOKENS, **LAYERS, num_key_value_heads=1, tie_word_embeddings=True, initializer_range=0.3
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**TOKENS, **LAYERS, **CALM)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**LAYERS, **CALM, image_size=16, patch_size=8)),
}


def save_tiny(kind, folder):
    torch.manual_seed(0)
    KINDS[kind]().save_pretrained(folder)
    if kind == "vit":
        keys = {"size": {"height": 16, "width": 16}, "image_mean": [0.5] * 3, "image_std": [0.25] * 3}
        (folder / "preprocessor_config.json").write_text(json.dumps(keys))
    else:
        write_tokenizer(folder, TEMPLATE if kind == "llama" else None, framed=kind == "bert")
    return folder
