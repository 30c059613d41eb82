"""Loads a model and its tokenizer with transformers, which runs no code of theirs unless told to."""

import json
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from fedort.core.errors import InputError
from fedort.preparation.pytorch.exporters import gist

PICTURES = "image-classification"
_CLASSES = {
    "causal-lm": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
    "classification": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),
    "token-classification": ("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),
    PICTURES: ("AutoModelForImageClassification", "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING"),
}


@dataclass(frozen=True)
class Pretrained:
    """A model on the hub or in a folder."""

    name: str
    trust_remote_code: bool
    allow_pickle: bool

    def config(self) -> Any:
        if (path := Path(self.name)).is_dir() and not (path / "config.json").is_file():
            raise InputError(
                f"{self.name}: the folder has no config.json; save the model with save_pretrained"
            )
        try:
            with _quietly():
                return transformers.AutoConfig.from_pretrained(
                    self.name, trust_remote_code=self.trust_remote_code
                )
        except Exception as error:  # transformers' errors share no narrower base
            if "trust_remote_code" in str(error):
                cause = "it brings its own code. If you have read that, pass --trust-remote-code"
            elif "model type" in str(error) or "model_type" in str(error):
                cause = f"transformers {transformers.__version__} does not know its architecture"
            else:
                cause = f"there is no such folder, and the hub gave no model of that name ({gist(error)})"
            raise InputError(f"{self.name}: {cause}") from None

    def task_for(self, config: Any, task: str) -> str:
        """The task, which for a model of pictures "classification" may stand for."""
        suited = [
            name for name, (_, known) in _CLASSES.items() if type(config) in getattr(transformers, known)
        ]
        if task == "classification" and task not in suited and PICTURES in suited:
            return PICTURES
        if getattr(config, "is_encoder_decoder", False):
            raise InputError(
                f"{self.name}: {config.model_type} is an encoder with a decoder, which is not supported"
            )
        if task not in suited and not getattr(config, "auto_map", None):
            others = f"It has {' and '.join(suited)}" if suited else "Export it to ONNX yourself"
            raise InputError(
                f"{self.name}: the architecture {config.model_type} has no model for {task}. {others}"
            )
        return task

    def model(self, config: Any, task: str, classes: Sequence[str] | None) -> tuple[Any, list[str]]:
        """The module in float32, and the names of the parameters that the checkpoint lacks."""
        if classes:
            config.id2label, config.label2id = (
                dict(enumerate(classes)),
                {name: at for at, name in enumerate(classes)},
            )
        os.environ.setdefault(
            "DISABLE_SAFETENSORS_CONVERSION", "1"
        )  # or it would ask the hub to convert a pickle
        try:
            with _quietly(), torch.random.fork_rng(devices=[]):
                torch.manual_seed(0)  # for a new head
                module, report = getattr(transformers, _CLASSES[task][0]).from_pretrained(
                    self.name,
                    config=config,
                    dtype=torch.float32,
                    attn_implementation="eager",
                    use_safetensors=None if self.allow_pickle else True,
                    trust_remote_code=self.trust_remote_code,
                    ignore_mismatched_sizes=bool(classes),
                    output_loading_info=True,
                )
        except Exception as error:
            if not self.allow_pickle and isinstance(error, OSError) and "safetensors" in str(error):
                cause = "it has no safetensors. A pickle can run code; to load one, pass --allow-pickle"
            else:
                cause = f"transformers cannot load it: {gist(error)}"
            raise InputError(f"{self.name}: {cause}") from None
        return module, sorted({*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])})

    def tokenizer(self, for_words: bool) -> tuple[Any, dict[str, str]]:
        """The tokenizer, and its files."""
        try:
            with _quietly(), tempfile.TemporaryDirectory() as scratch:
                options = {"add_prefix_space": True} if for_words else {}
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    self.name, trust_remote_code=self.trust_remote_code, **options
                )
                tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
                tokenizer.save_pretrained(scratch)
                files = {
                    p.name: p.read_text(encoding="utf-8")
                    for p in Path(scratch).glob("*")
                    if p.suffix in (".json", ".jinja")
                }
            # Without its files, transformers makes up a tokenizer that knows only its special tokens.
            if "tokenizer.json" not in files or len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
                raise ValueError("it has no tokenizer.json, and no vocabulary from which to make one")
        except Exception as error:
            way_out = "Save one beside the model with tokenizer.save_pretrained"
            raise InputError(
                f"{self.name}: its tokenizer is missing or cannot be read ({gist(error)}). {way_out}"
            ) from None
        return tokenizer, files

    def preprocessing(self) -> dict[str, Any]:
        """The content of preprocessor_config.json."""
        try:
            with _quietly():
                return dict(
                    json.loads(
                        Path(
                            transformers.utils.cached_file(self.name, "preprocessor_config.json") or ""
                        ).read_bytes()
                    )
                )
        except Exception as error:
            raise InputError(
                f"{self.name}: its preprocessor_config.json is missing or cannot be read ({gist(error)})"
            ) from None


@contextmanager
def _quietly() -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with warnings.catch_warnings(action="ignore"):
        yield
