"""`evaluate`, which scores a trained model on labelled data."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedort.config import validation
from fedort.config.experiment import locate_model
from fedort.config.overrides import overridden
from fedort.config.settings import ModelSettings, Schema, TextFormat
from fedort.config.user_code import is_reference
from fedort.core.arguments import checked
from fedort.core.arrays import Weights
from fedort.core.errors import InputError
from fedort.core.files import scratch_folder
from fedort.core.processes import cores
from fedort.core.signature import Prediction
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples
from fedort.data.formats.folders import holds_clients
from fedort.data.loading import HOST_BYTES, gather
from fedort.data.schema.infer_schema import infer
from fedort.data.schema.preprocessing import preprocess
from fedort.data.sources import Source, read, read_sites
from fedort.engine.compute import Compute
from fedort.engine.evaluator import Evaluator
from fedort.evaluating.trained import Trained, as_run, format_of, model_table, with_keys
from fedort.metrics import named
from fedort.preparation.prepare import build_bundle
from fedort.run.judging import central_scorer, judge
from fedort.store.bundle import Bundle
from fedort.store.run import RoundChoice, read_bundle, read_schema

log = logging.getLogger(__name__)

_FEW_CLASSES, _MANY_CLASSES = 20, 1000


@checked
def evaluate(
    model: Trained,
    data: Source,
    *,
    metrics: Iterable[str] | None = None,
    round: RoundChoice = None,
    client: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str = "cpu",
) -> dict[str, Any]:
    """The metrics of a run's model or of an ONNX file on some data, by default all that suit it.

    The data is read as in training. A folder of sites also gives each one's figures, as NAME/SITE.
    `overrides` sets keys such as "data.target", or "model.loss" for a file that does not record its own.
    """
    run, keys = as_run(model, round, client), overrides or {}
    with scratch_folder() as scratch:
        bundle = run and read_bundle(run.folder).verify()
        is_as_trained = not any(key.startswith("model.") for key in keys)
        if run and bundle and is_as_trained and (bundle.index.prediction or not bundle.has_built_in_loss):
            weights = bundle.manifest.join(run.weights(round, client=client))
            schema, saved = bundle.completed(read_schema(run.folder)), format_of(run)
        else:
            bundle, weights, schema, saved = _prepared(model, round, client, keys, scratch)
        compute = Compute(device=device).resolved()
        evaluator = Evaluator(bundle, compute, 1 if compute.gpu is not None else cores())
    own = run.experiment.get("evaluation", {}).get("metrics") or () if run else ()
    names = [*_suitable(bundle.index.prediction), *(name for name in own if not is_reference(name))]
    chosen = [metrics] if isinstance(metrics, str) else metrics
    scorer = central_scorer(names if chosen is None else list(chosen), bundle.index.prediction)

    schema, sites = _read(data, *with_keys(schema, saved, keys), bundle)
    whole = Dataset.joined(list(sites.values())) if len(sites) > 1 else next(iter(sites.values()))
    assert whole
    figures, doubt = judge(evaluator, scorer, weights, whole)
    if not np.isfinite(figures["loss"]):
        raise InputError(f"{whole.source}: the model's loss on it is NaN or infinite")
    if doubt:
        log.warning("the model %s", doubt)
    figures = {"examples": len(whole)} | figures
    for site, part in sites.items() if len(sites) > 1 else ():
        of_site = {"examples": len(part)} | judge(evaluator, scorer, weights, part)[0]
        figures |= {f"{name}/{site}": value for name, value in of_site.items() if name in figures}
    return figures | ({"classes": list(schema.classes)} if schema.classes and "confusion" in figures else {})


def _prepared(
    source: Trained, round: RoundChoice, client: str | None, keys: Mapping[str, Any], scratch: Path
) -> tuple[Bundle, Weights, Schema, TextFormat]:
    """The model made into a bundle, since that is where its loss and its scores come from."""
    table, record = model_table(source, round, client, scratch)
    stated = overridden(
        {"model": table}, {key: value for key, value in keys.items() if key.startswith("model.")}
    )
    settings = locate_model(validation.convert(stated["model"], ModelSettings, "model"), lambda path: path)
    bundle = build_bundle(settings, 0, scratch / "bundle")
    return bundle, bundle.initial_weights(), record.schema, record.layout


def _read(
    data: Source, schema: Schema, saved: TextFormat, bundle: Bundle
) -> tuple[Schema, dict[str, Dataset]]:
    sites: dict[str, Examples]
    saved = replace(saved, plain_text=True) if schema.tokenizer and saved.plain_text is None else saved
    if isinstance(data, str | os.PathLike) and holds_clients(Path(data)):
        sites = read_sites(Path(data), saved, "test")
    else:
        sites = {"": read(data, "test", text_format=saved)}
    if not (schema.features or schema.tokenizer):  # the model has not been trained on a table
        schema = infer(schema, bundle.signature, list(sites.values()), None)
    return schema, {
        site: preprocess(gather(examples, schema, bundle.signature, HOST_BYTES), schema, bundle.signature)
        for site, examples in sites.items()
    }


def _suitable(what: Prediction | None) -> list[str]:
    if what is None or what.kind not in named.CLASSIFIERS:
        return {"values": ["mae", "rmse", "r2"], "risk": ["c_index"]}.get(what.kind if what else "", [])
    if what.is_dense:
        return ["dice", "iou"] if what.count <= _FEW_CLASSES * 2 or what.kind == "labels" else ["perplexity"]
    ranked = ["auc", "average_precision"] * (what.count <= _MANY_CLASSES)
    last = ["confusion"] if what.count <= _FEW_CLASSES else ["top5"] * (what.kind == "classes")
    return [*ranked, "balanced_accuracy", "f1", "precision", "recall", *last]
