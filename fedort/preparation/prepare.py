"""Turn an ONNX file into a bundle that trains correctly, or refuse it by name."""

import logging
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedort.config import validation
from fedort.config.experiment import Experiment, PathLike, locate_model
from fedort.config.settings import ModelSettings
from fedort.core.arguments import checked
from fedort.core.errors import InputError
from fedort.core.files import PARTIAL
from fedort.preparation import cache
from fedort.preparation.identity import check_agreement, model_identity
from fedort.store.bundle import CPU_FORMS, INDEX, Bundle, is_bundle

__all__ = ["build_bundle", "model_identity", "prepare"]

log = logging.getLogger(__name__)

_STAGED = "bundle" + PARTIAL


@checked
def prepare(source: PathLike | Experiment, output: PathLike, **model: Any) -> Path:
    """Prepare an ONNX file, or an experiment's model, into the folder `output`, and return that.

    The keyword arguments are the keys of an experiment's [model] table. `loss` may also be an
    `onnxblock.Block`, which is called with the names of the model's outputs.
    """
    folder = Path(output)
    ours = {_STAGED, INDEX, *Bundle.open(folder).index.files} if is_bundle(folder) else {_STAGED}
    if folder.exists() and (folder.is_file() or any(path.name not in ours for path in folder.iterdir())):
        raise InputError(f"{folder}: it exists, and is more than a bundle to replace; name another folder")

    if not isinstance(source, Experiment) and Path(source).suffix.lower() == ".toml":
        source = Experiment.load(source)
    table: dict[str, Any] = (
        validation.plain(source.model) if isinstance(source, Experiment) else {"path": os.fspath(source)}
    )
    table |= {key: value for key, value in model.items() if value is not None}
    seed = source.seed if isinstance(source, Experiment) else 0
    with tempfile.TemporaryDirectory(prefix="fedort-") as scratch:
        if not isinstance(table.get("loss"), str | os.PathLike | Mapping | list | tuple | None):
            table["loss"] = _block_as_file(table, seed, Path(scratch, "loss.onnx"))
        settings = locate_model(validation.convert(table, ModelSettings, "model"), lambda path: path)
        _build_in_place(settings, seed, folder)
    return folder


def build_bundle(settings: ModelSettings, seed: int, folder: Path, afresh: bool = False) -> Bundle:
    """Make a new folder with the bundle for these settings. If they name a bundle, it is copied.

    Whatever is prepared goes into the cache. With `afresh`, nothing is taken from it.
    """
    if settings.path and Path(settings.path).is_dir():
        check_agreement(settings, given := Bundle.open(Path(settings.path)).verify())
        return given.copy_to(folder)
    bundle = None if afresh else cache.fetch(settings, seed, folder)
    if bundle is None:
        from fedort.preparation.child import build_apart  # not before it may run as the child

        folder.mkdir()
        build_apart(settings, seed, folder)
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
            (staged / name).replace(folder / name)
        for name in set(CPU_FORMS.values()) - names.keys():  # an earlier bundle's
            (folder / name).unlink(missing_ok=True)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        for path in made:
            path.rmdir()
        raise
    staged.rmdir()


def _block_as_file(table: Mapping[str, Any], seed: int, path: Path) -> Path:
    from fedort.preparation.blocks import save_as_loss_graph

    settings = validation.convert({**table, "loss": None}, ModelSettings, "model")
    save_as_loss_graph(table["loss"], settings, seed, path)
    return path
