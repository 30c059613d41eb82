"""Turn an ONNX file into a bundle that trains correctly, or refuse it by name."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard, cast

from msgspec.structs import replace

from fedort.config import validation
from fedort.config.experiment import PASSED, Experiment, ExperimentLike, PathLike, as_experiment, locate_model
from fedort.config.settings import Loss, ModelSettings
from fedort.core.arguments import checked
from fedort.core.errors import InputError
from fedort.core.files import PARTIAL
from fedort.core.system import system
from fedort.data.partition.training_data import TrainingData, sized
from fedort.data.schema.sizing import needs_data
from fedort.data.sources import read_test
from fedort.preparation import cache
from fedort.preparation.given import Model, given_model
from fedort.preparation.identity import check_agreement
from fedort.store.bundle import FORM_FILES, INDEX, Bundle, is_bundle

log = logging.getLogger(__name__)

_STAGED = "bundle" + PARTIAL


@checked
def prepare(
    source: ExperimentLike | Model,
    output: PathLike,
    *,
    model: Model | None = None,
    example_input: Any = None,
    **keys: Any,
) -> Path:
    """Prepare a model, or an experiment's, into the folder `output`, and return that.

    A model is an ONNX file, an ONNX model in memory, or a PyTorch module with an `example_input`. Beside an
    experiment, `model` stands in for its `model.path`. The other keyword arguments are the keys of the
    [model] table. `loss` may also be an `onnxblock.Block`, which is called with the model's output names.
    """
    folder = Path(output)
    ours = {_STAGED, INDEX, *Bundle.open(folder).index.files} if is_bundle(folder) else {_STAGED}
    if folder.exists() and (folder.is_file() or any(path.name not in ours for path in folder.iterdir())):
        raise InputError(f"{folder}: it exists, and is more than a bundle to replace; name another folder")

    if _is_experiment(source):
        given = given_model(model, example_input, "prepare")
        experiment = as_experiment(source, given.overrides)
        if needs_data(experiment):
            has_test = experiment.data.test and Path(experiment.data.test).exists()
            experiment = sized(
                experiment, TrainingData(experiment.data), read_test(experiment.data) if has_test else None
            )
        table, seed = validation.plain(experiment.model), experiment.seed
    elif model is None:
        given = given_model(cast(Model, source), example_input, "prepare")
        table, seed = {"path": source if isinstance(source, str | os.PathLike) else PASSED}, 0
    else:
        raise InputError("prepare: source and model both give a model; leave one out")
    table |= {key: value for key, value in keys.items() if value is not None}
    is_block = not isinstance(table.get("loss"), str | os.PathLike | Mapping | list | tuple | None)
    block = table.pop("loss") if is_block else None
    stated = locate_model(validation.convert(table, ModelSettings, "model"), lambda path: path)
    with given.on_disk(stated) as settings, tempfile.TemporaryDirectory(prefix="fedort-") as scratch:
        if is_block:
            settings = _with_block(settings, block, seed, Path(scratch, "loss.onnx"))
        _build_in_place(settings, seed, folder)
    return folder


def _is_experiment(source: object) -> TypeGuard[ExperimentLike]:
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() == ".toml"
    return isinstance(source, Experiment | Mapping)


def build_bundle(settings: ModelSettings, seed: int, folder: Path, afresh: bool = False) -> Bundle:
    """Make a new folder with the bundle for these settings. If they name a bundle, it is copied.

    Whatever is prepared goes into the cache. With `afresh`, nothing is taken from it.
    """
    if settings.path and Path(settings.path).is_dir():
        check_agreement(settings, given := Bundle.open(Path(settings.path)).verify())
        return given.copy_to(folder)
    afresh |= any(term.function for term in settings.loss or ())  # whatever it imports may have changed
    bundle = None if afresh else cache.fetch(settings, seed, folder)
    if bundle is None:
        from fedort.preparation.child import run_apart  # not before it may run as the child

        folder.mkdir()
        run_apart(
            "pipeline", settings.path or str(settings.name), validation.plain(settings), seed, str(folder)
        )
        bundle = Bundle.open(folder)
        cache.keep(settings, seed, bundle)
    for guess in bundle.index.guesses:
        log.info("note: %s", guess)
    return bundle


def _build_in_place(settings: ModelSettings, seed: int, folder: Path) -> None:
    """Prepare into a folder that may hold a bundle.

    Whatever the folder held stays until the new bundle is complete.
    """
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    staged = folder / _STAGED
    shutil.rmtree(staged, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        names = build_bundle(settings, seed, staged, afresh=True).index.files
        for name in (*names, INDEX):
            system.rename(staged / name, folder / name)
        for name in FORM_FILES - names.keys():  # an earlier bundle's
            (folder / name).unlink(missing_ok=True)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        for path in made:
            path.rmdir()
        raise
    staged.rmdir()


def _with_block(settings: ModelSettings, block: Any, seed: int, path: Path) -> ModelSettings:
    """The settings with one of ORT's blocks as the loss, which is saved at `path`."""
    from fedort.preparation.blocks import save_as_loss_graph

    save_as_loss_graph(block, settings, seed, path)
    return replace(settings, loss=(Loss(kind=str(path)),))
