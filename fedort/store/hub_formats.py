"""Exports a run as transformers and PEFT load it: safetensors, or a LoRA adapter."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import safetensors.numpy

from fedort.config.settings import Schema
from fedort.core.arrays import Array, Weights
from fedort.core.errors import InputError, listing
from fedort.core.files import PARTIAL, replacing
from fedort.core.system import system
from fedort.store.bundle import TOKENIZER, Bundle, LowRank
from fedort.store.export import read_template, trained_values

ORIGIN = "fedort.origin"  # the key in a model's metadata
_TASK_TYPES = {"causal-lm": "CAUSAL_LM", "classification": "SEQ_CLS", "token-classification": "TOKEN_CLS"}
_PREFIX = "base_model.model."
_INSTEAD = "export it with --format safetensors"


class Origin(msgspec.Struct, frozen=True, kw_only=True):
    """What `fedort import` records of the model that it started from."""

    name: str | None = None
    task: str | None = None
    files: dict[str, str] = {}  # config.json and the like
    parameters: list[str] = []  # the initializers that are in the module's state dict
    new: list[str] = []  # those among them that the checkpoint lacked
    head: list[str] = []  # the modules that PEFT expects in any adapter for this task


def read_origin(model: onnx.ModelProto) -> Origin:
    return msgspec.json.decode(
        next((e.value for e in model.metadata_props if e.key == ORIGIN), "{}"), type=Origin
    )


def export_safetensors(bundle: Bundle, weights: Weights, schema: Schema, path: Path) -> Path:
    """One .safetensors file, or a folder that also has the model's configuration and tokenizer."""
    model, initial = read_template(bundle)
    origin, values = read_origin(model.proto), trained_values(bundle, weights, initial)
    names = origin.parameters or [
        t.name for t in bundle.index.tensors if t.role != "constant" and t.name in initial
    ]
    tensors = {name: values[name]() for name in names}
    if path.suffix == ".safetensors":
        _save(tensors, path)
    else:
        _write(path, _with_classes(origin.files, schema) | _tokenizer_files(bundle))
        _save(tensors, path / "model.safetensors")
    return path


def export_peft(bundle: Bundle, weights: Weights, schema: Schema, path: Path) -> Path:
    """A folder with the LoRA factors, and with each module that was trained in full or is new."""
    model, initial = read_template(bundle)
    origin, values = read_origin(model.proto), trained_values(bundle, weights, initial)
    if not (adapters := [recipe for recipe in bundle.index.recipes if isinstance(recipe, LowRank)]):
        raise InputError(
            "the run has no model.lora, so it has no adapter; export it with --format safetensors"
        )
    if unnamed := [r.initializer for r in adapters if not r.initializer.endswith(".weight")]:
        raise InputError(
            f"PEFT goes by modules' names, which the export to ONNX has lost for {listing(unnamed, 3)}; "
            "make the model with fedort import"
        )
    nodes = model.proto.graph.node
    tables = {node.input[0] for node in nodes if node.op_type == "Gather"}
    tables &= {name for node in nodes if node.op_type != "Gather" for name in node.input}
    changed = {
        *bundle.manifest.split(weights),
        *(r.initializer for r in bundle.index.recipes),
    } & initial.keys()
    if tied := sorted(tables & changed):
        raise InputError(
            f"{tied[0]} is an embedding and a layer's weight, which PEFT would untie; {_INSTEAD}"
        )
    if bundle.index.settings["reinitialize"]:
        raise InputError(f"model.reinitialize has changed the base, which no adapter holds; {_INSTEAD}")

    tensors, is_flipped = dict[str, Array](), False
    for recipe in adapters:
        left, right = values[recipe.left](), values[recipe.right]()
        is_flipped |= (flipped := ".lora_A" in recipe.left)  # the weight is (in, out), as in GPT-2
        a, b = (left.T, right.T) if flipped else (right, left)
        module = _PREFIX + _module_of(recipe.initializer)
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
    changed -= {recipe.initializer for recipe in adapters}
    whole = {*origin.head, *map(_module_of, (*origin.new, *changed))}
    # PEFT goes by a name's end, so for it "classifier" also names pre_classifier.
    whole |= {module for module in map(_module_of, origin.parameters) if module.endswith(tuple(whole))}
    whole -= {name for name in whole for outer in whole if name.startswith(f"{outer}.")}
    if both := [
        r.initializer for r in adapters for module in whole if r.initializer.startswith(f"{module}.")
    ]:
        raise InputError(
            f"{_module_of(both[0])} has both an adapter and parameters that are new or trained, which "
            "PEFT cannot hold; export it with --format safetensors"
        )
    inside = tuple(f"{module}." for module in whole)
    tensors |= {
        _PREFIX + name: values[name]() for name in origin.parameters or initial if name.startswith(inside)
    }

    lora = bundle.index.settings["lora"]
    config = {
        "peft_type": "LORA",
        "task_type": _TASK_TYPES.get(origin.task or ""),
        "base_model_name_or_path": origin.name,
        "r": lora["rank"],
        "lora_alpha": lora["alpha"] or lora["rank"],
        "lora_dropout": lora.get("dropout", 0.0),
        "target_modules": sorted(_module_of(recipe.initializer) for recipe in adapters),
        "modules_to_save": sorted(whole) or None,
        "fan_in_fan_out": is_flipped,
        "bias": "none",
        "inference_mode": True,
    }
    _write(path, {"adapter_config.json": json.dumps(config, indent=2)} | _tokenizer_files(bundle))
    _save(tensors, path / "adapter_model.safetensors")
    return path


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _with_classes(files: Mapping[str, str], schema: Schema) -> dict[str, str]:
    """The model's files, with the names that the classes had in the run."""
    known = {
        name: files[name]
        for name in ("config.json", "generation_config.json", "preprocessor_config.json")
        if name in files
    }
    if "config.json" in known and schema.classes:
        names = list(map(str, schema.classes))
        labels: dict[str, Any] = {
            "id2label": dict(enumerate(names)),
            "label2id": {n: at for at, n in enumerate(names)},
        }
        known["config.json"] = json.dumps(json.loads(known["config.json"]) | labels, indent=2)
    return known


def _tokenizer_files(bundle: Bundle) -> dict[str, str]:
    if TOKENIZER not in bundle.index.files:
        return {}
    files: dict[str, str] = json.loads((bundle.verify(TOKENIZER).folder / TOKENIZER).read_bytes())["files"]
    return {name: text for name, text in files.items() if name == Path(name).name}


def _write(folder: Path, files: Mapping[str, str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: this is a file; name the folder to write")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with replacing(folder / name) as file:
            file.write(text.encode())


def _save(tensors: Mapping[str, Array], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        partial.touch()
        mode = partial.stat().st_mode  # the library would make it private
        safetensors.numpy.save_file(arrays, partial, {"format": "pt"})
        partial.chmod(mode)
        system.rename(partial, path)
    finally:
        partial.unlink(missing_ok=True)
