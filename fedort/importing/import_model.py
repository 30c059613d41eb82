"""Writes a folder with a Hugging Face model in ONNX, its tokenizer or preprocessing, and an experiment."""

import json
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from fedort.core.errors import InputError, listing
from fedort.core.extras import require
from fedort.core.files import PARTIAL
from fedort.core.system import system
from fedort.data.schema.labels import key_of
from fedort.graph.serialization import with_stubs
from fedort.importing import experiment
from fedort.store.hub_formats import ORIGIN, Origin
from fedort.store.onnx_files import SplitModel

log = logging.getLogger(__name__)

_LENGTH = 256  # tokens, unless the model takes fewer
_HEADS = ("classifier", "score")


def import_model(
    name: str,
    task: str,
    output: Path,
    data: Path | None = None,
    classes: Sequence[str] | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
) -> Path:
    """Write the folder whole or not at all, and return the path of its experiment."""
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise InputError(f"{output}: it exists, and is not empty; name a new folder")
    for library in "torch", "transformers", "onnxscript":
        require(library, "import", "fedort import")
    from fedort.importing import graph
    from fedort.importing.pretrained import PICTURES, Pretrained

    source = Pretrained(name, trust_remote_code, allow_pickle)
    task = source.task_for(config := source.config(), task)
    if task == "causal-lm" and classes:
        raise InputError("--classes belongs to a classifier, and not to causal-lm")
    data_keys = experiment.data_keys(data, output)
    if task != "causal-lm" and data and not classes:
        classes = experiment.classes_in(data, task)
        # A head that knows these classes keeps its own order of them.
        classes = None if {*map(key_of, classes)} <= {*map(key_of, config.id2label.values())} else classes
    if task == PICTURES:
        files = {"preprocessor_config.json": json.dumps(preprocessing := source.preprocessing(), indent=2)}
        data_keys |= experiment.picture_keys(preprocessing)
    else:
        tokenizer, files = source.tokenizer(for_words=task == "token-classification")
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _LENGTH + 2
        data_keys |= {"tokenizer": ".", "max_length": min(_LENGTH, tokenizer.model_max_length, positions - 2)}
        if task != "causal-lm" and getattr(config, "pad_token_id", None) is None:
            config.pad_token_id = tokenizer.pad_token_id  # by which a decoder finds each row's last token

    log.info("loading %s", name)
    module, new = source.model(config, task, classes)
    if task == PICTURES:
        shape = (getattr(config, "num_channels", 3), *data_keys["image_size"])
        traced, other = (graph.made_up_pictures(shape, batch) for batch in (2, 3))
    else:
        with_types = getattr(config, "type_vocab_size", 0) > 1
        traced, other = (graph.made_up_text(module, with_types, *sizes) for sizes in ((2, 7), (3, 11)))
    log.info("exporting it to ONNX, and checking that against PyTorch")
    try:
        model = graph.export_graph(module, traced, other)
    except InputError as error:
        raise InputError(f"{name} ({config.model_type}): {error}") from None

    own = {"config.json": module.config.to_json_string()} | {
        n: t for n, t in files.items() if "preprocessor" in n
    }
    own |= (
        {"generation_config.json": module.generation_config.to_json_string()} if task == "causal-lm" else {}
    )
    heads = [] if task == "causal-lm" else [head for head in _HEADS if hasattr(module, head)]
    origin = Origin(
        name=str(Path(name).resolve()) if Path(name).is_dir() else name,
        task=task,
        files=own,
        parameters=[key for key in module.state_dict() if key in model.graph.initializers],
        new=[key for key in new if key in model.graph.initializers],
        head=heads,
    )
    model.metadata_props[ORIGIN] = msgspec.json.encode(origin).decode()
    if origin.new:
        log.info("note: the checkpoint lacks %s, which starts afresh and trains", listing(origin.new, 4))
    names = [] if task == "causal-lm" else [str(label) for _, label in sorted(module.config.id2label.items())]
    # Sample pictures lie in folders that are numbered, since a class's name may not do for a folder's.
    data_keys |= {"classes": names if data or task != PICTURES else None, "holdout": 0.2}
    tables = {"model": _model_keys(origin), "data": data_keys, "local": _local_keys(task)}

    staged = output.resolve().with_name(output.resolve().name + PARTIAL)
    shutil.rmtree(staged, ignore_errors=True)
    staged.mkdir(parents=True)
    try:
        proto, large = with_stubs(model)
        SplitModel(proto, {name: array.view for name, array in large.items()}).save(
            staged / "model.onnx", apart=True
        )
        for file, text in (files | {"experiment.toml": experiment.experiment_text(tables)}).items():
            (staged / file).write_text(text, encoding="utf-8")
        if data is None:
            experiment.write_sample(staged / experiment.SAMPLE, task, names)
        with suppress(FileNotFoundError):
            output.rmdir()  # which is empty. Windows renames nothing over a folder
        system.rename(staged, output)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return output / "experiment.toml"


def _model_keys(origin: Origin) -> dict[str, Any]:
    losses = {
        "causal-lm": "next-token",
        "token-classification": {"kind": "cross-entropy", "ignore_index": -100},
    }
    targets = experiment.lora_targets(origin.parameters)
    is_convolutional = origin.task == "image-classification" and not targets
    fresh = sorted({*origin.head, *(name.rpartition(".")[0] for name in origin.new)})
    return {
        "path": "model.onnx",
        "loss": losses.get(str(origin.task)),
        "lora": None if is_convolutional else {"rank": 8, "alpha": 16, "targets": targets or ["all-linear"]},
        "train": [f"{name}.*" for name in fresh if not any(name.startswith(f"{outer}.") for outer in fresh)],
        "batch_norm": "frozen" if is_convolutional else None,
    }


def _local_keys(task: str) -> dict[str, Any]:
    return {"optimizer": "adamw", "lr": 0.001, "batch_size": 4 if task == "causal-lm" else 16, "steps": 10}
