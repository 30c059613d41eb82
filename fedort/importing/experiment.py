"""The experiment that `fedort import` writes, and sample data on which it runs until there is real data."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedort.config.settings import DataSettings, Schema
from fedort.core.errors import InputError
from fedort.core.extras import require
from fedort.core.signature import Field
from fedort.data.formats.folders import holds_clients
from fedort.data.formats.tables.table_examples import TableExamples
from fedort.data.partition.training_data import TrainingData
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.labels import in_order, is_missing, key_of
from fedort.data.schema.problems import toml
from fedort.data.text.columns import with_text_columns

SAMPLE = "sample-data"
_SITES = ("north", "south")
_ATTENTION = ("q_proj", "v_proj", "query", "value", "q_lin", "v_lin", "query_proj", "value_proj")
_FUSED = ("c_attn", "qkv_proj", "query_key_value", "Wqkv")
_THINGS = ("bread", "coffee", "rain", "music", "paper", "water", "light", "stone", "snow", "wood")


def lora_targets(parameters: Sequence[str]) -> list[str]:
    """The queries and values of attention, as PEFT chooses by default."""
    modules = {name.split(".")[-2] for name in parameters if name.endswith(".weight")}
    return [name for name in (*_ATTENTION, *_FUSED) if name in modules]


def classes_in(data: Path, task: str) -> list[str]:
    """All the labels in the user's data, in order."""
    is_text, spellings = task != "image-classification", dict[str, str]()
    settings = DataSettings(train=str(data), tokenizer="unused" if is_text else None)
    signature = (Field("target", "int64", (None,) * (task == "token-classification"), True),)
    for examples in TrainingData(settings).examples():
        schema: Schema = settings.schema
        if isinstance(examples, TableExamples):
            schema = (
                with_text_columns(schema, signature, examples.table)
                if is_text
                else infer(schema, (), [examples], None)
            )
        if not (labels := examples.labels(schema, signature)):
            raise InputError(f"{examples.source}: it does not show the classes; name them with --classes")
        spellings |= {key_of(name): name for name in labels.names if not is_missing(name)}
    return in_order(spellings.values())


def picture_keys(preprocessing: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of [data] that stand for a preprocessor's settings."""
    is_cropped = preprocessing.get("do_center_crop") or "crop_pct" in preprocessing
    size = preprocessing.get("crop_size" if preprocessing.get("do_center_crop") else "size") or 224
    sides = (
        [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
        if isinstance(size, dict)
        else [size] * 2
    )
    keys: dict[str, Any] = {"image_size": sides, "resize": "crop" if is_cropped else "stretch"}
    keys["scale"] = (
        preprocessing.get("rescale_factor", 1 / 255) if preprocessing.get("do_rescale", True) else 1
    )
    if preprocessing.get("do_normalize", True) and "image_mean" in preprocessing:
        keys |= {"mean": preprocessing["image_mean"], "std": preprocessing["image_std"]}
    return keys


def data_keys(data: Path | None, folder: Path) -> dict[str, Any]:
    if data is None:
        return {"train": SAMPLE, "clients": len(_SITES)}
    is_near = data.resolve().is_relative_to(folder.resolve().parent)
    path = Path("..", data.resolve().relative_to(folder.resolve().parent)) if is_near else data.resolve()
    count = (
        len(TrainingData(DataSettings(train=str(data), plain_text=True)).examples())
        if holds_clients(data)
        else 2
    )
    return {"train": path.as_posix(), "clients": count}


def experiment_text(tables: Mapping[str, Mapping[str, Any]]) -> str:
    lines = ["rounds = 5"]
    for name, table in tables.items():
        lines += ["", f"[{name}]", *(f"{key} = {_inline(value)}" for key, value in table.items() if value)]
    return "\n".join(lines) + "\n"


def write_sample(folder: Path, task: str, classes: Sequence[str]) -> None:
    """A few made-up examples for each of two sites, in the form that real ones should have."""
    for number, site in enumerate(_SITES):
        labels = [classes[(at + number) % len(classes)] if classes else "" for at in range(len(_THINGS))]
        if task == "image-classification":
            image = require("PIL.Image", "images", "sample pictures")
            for at, label in enumerate(labels):
                (home := folder / site / str(classes.index(label))).mkdir(parents=True, exist_ok=True)
                colour = np.random.default_rng(classes.index(label)).integers(200, size=3) + at
                image.new("RGB", (32, 32), tuple(colour.tolist())).save(home / f"{at}.png")
            continue
        rows = [
            _sample_row(task, thing, site, label, classes)
            for thing, label in zip(_THINGS, labels, strict=True)
        ]
        folder.mkdir(exist_ok=True)
        (folder / f"{site}.jsonl").write_text(
            "".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8"
        )


def _sample_row(task: str, thing: str, site: str, label: str, classes: Sequence[str]) -> dict[str, Any]:
    sentence = f"There is {thing} in the {site}"
    if task == "causal-lm":
        return {"prompt": f"Where is there {thing}?", "response": f"{sentence}."}
    if task == "classification":
        return {"text": f"{sentence}.", "label": label}
    return {
        "tokens": sentence.split(),
        "labels": [label if word == thing else classes[0] for word in sentence.split()],
    }


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {toml(entry)}" for key, entry in value.items()) + " }"
    return toml(value)
