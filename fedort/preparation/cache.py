"""Bundles that have been prepared before. The cache only saves time, so no fault in it is an error."""

import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from fedort.config.settings import ModelSettings
from fedort.core.errors import InputError
from fedort.core.files import PARTIAL, cache_folder, file_digest
from fedort.engine.compute import DEFAULT
from fedort.engine.wheels import WHEELS
from fedort.preparation.identity import portable_settings
from fedort.store.bundle import Bundle

_MAX_BYTES = 2**32  # beyond which those that were used longest ago are removed


def find(settings: ModelSettings, seed: int) -> Bundle | None:
    """The cached bundle for these settings, if there is a sound one."""
    with suppress(InputError, OSError):
        bundle, beside = Bundle.open(_home(settings, seed)).verify(), Path(settings.path or "").parent
        # Only a prepared model says which other files hold its weights.
        if all(file_digest(beside / name) == digest for name, digest in bundle.index.external_data.items()):
            os.utime(bundle.folder)
            return bundle
    return None


def fetch(settings: ModelSettings, seed: int, folder: Path) -> Bundle | None:
    """Copy the cached bundle into a new folder. Another process may remove the entry at any moment."""
    try:
        return found.copy_to(folder) if (found := find(settings, seed)) else None
    except (InputError, OSError):
        shutil.rmtree(folder, ignore_errors=True)
        return None


def keep(settings: ModelSettings, seed: int, bundle: Bundle) -> None:
    """Put a copy of the bundle into the cache."""
    with suppress(InputError, OSError):
        home = _home(settings, seed)
        if bundle.index.settings != portable_settings(settings):  # the model's file has changed meanwhile
            return
        home.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(PARTIAL, dir=home.parent) as scratch:
            copy = bundle.copy_to(Path(scratch, "bundle"))
            if home.exists() and not find(settings, seed):
                home.rename(Path(scratch, "unusable"))
            copy.folder.rename(home)  # which fails if another process was quicker
        _evict(home)


def _home(settings: ModelSettings, seed: int) -> Path:
    recipe = json.dumps([portable_settings(settings), seed, _tools(), DEFAULT.forms])
    return cache_folder() / "bundles" / hashlib.sha256(recipe.encode()).hexdigest()[:32]


@cache
def _tools() -> list[str]:
    """The versions that decide a bundle's bytes.

    fedort's is a digest of its source, since a checkout changes while its version number does not.
    """
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    names = (*WHEELS, "onnx", "onnx-ir", "numpy")
    return [
        source.hexdigest(),
        *(dist.version for name in names for dist in metadata.distributions(name=name)),
    ]


def _evict(newest: Path) -> None:
    total = 0
    for folder in sorted(newest.parent.iterdir(), key=lambda folder: -folder.stat().st_mtime):
        total += sum(path.stat().st_size for path in folder.rglob("*"))
        if total > _MAX_BYTES and folder != newest:
            shutil.rmtree(folder, ignore_errors=True)
