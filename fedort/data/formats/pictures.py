"""Examples that are picture files, in one subfolder for each class."""

import os
import re
import shutil
import unicodedata
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from fedort.config.settings import Schema
from fedort.core.arrays import Array
from fedort.core.errors import InputError, listing
from fedort.core.signature import Signature
from fedort.data.dataset import Dataset
from fedort.data.examples import Examples, raw_input
from fedort.data.formats.pixels import Pixels
from fedort.data.lazy import Lazy
from fedort.data.schema.conform import conform
from fedort.data.schema.labels import Labels, class_count

# HEIC, HEIF and DICOM cannot be read. They are listed so that they are refused by name, and not skipped.
_SUFFIX = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|gif|tiff?|webp|avif|p[pgb]m|hei[cf]|dcm)$", re.IGNORECASE)
_CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "__pycache__"}


def is_hidden(name: str) -> bool:
    """Whether a name is that of a hidden file, or of one that a system or an editor leaves behind."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def has_picture_suffix(name: str) -> bool:
    return bool(_SUFFIX.search(name))


class PictureExamples(Examples):
    """A folder of pictures, each labelled by its subfolder's name."""

    form = "pictures, in a subfolder for each class"
    keeps_order = False

    def __init__(self, folder: Path) -> None:
        self.source, self._folder = str(folder), folder
        self._files: list[str] = []  # relative to the folder
        self._strays: list[str] = []
        self._scan("", {folder.resolve()})
        # The same order on every system, though macOS spells accents in file names differently.
        self._files.sort(key=lambda name: unicodedata.normalize("NFC", name))
        if not self._files:
            raise InputError(f"{folder}: no subfolder holds pictures; there should be one for each class")

    def gather(self, schema: Schema, signature: Signature) -> Dataset:
        if len(signature) != 2 or not class_count(signature[1]):
            raise InputError(
                f"{self.source}: a folder of pictures suits a classifier with one input, and this is none"
            )
        pixels = Pixels(schema, signature[0], self.source)

        def fetch(rows: Array) -> Array:
            return np.stack([pixels.read(self._folder / self._files[row]) for row in rows])

        arrays = {
            signature[0].name: Lazy(len(self._files), fetch),
            signature[1].name: self.labels(schema, signature).numbered(schema.classes, signature[1]),
        }
        return conform(arrays, signature, self.source, raw_input(schema, signature))

    def labels(self, schema: Schema, signature: Signature) -> Labels:
        classes = [name.partition("/")[0] for name in self._files]
        labels = Labels.of(classes, lambda row, cause: InputError(f"{self._folder / classes[row]}: {cause}"))
        return labels.relabelled(schema.relabel)

    @property
    def paths(self) -> list[Path]:
        return [self._folder / name for name in self._files]

    def count(self, schema: Schema) -> int:
        return len(self._files)

    def save(self, shares: Mapping[Path, Array], schema: Schema) -> None:
        for path, rows in shares.items():
            for name in (self._files[row] for row in rows):
                (path / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self._folder / name, path / name)

    def notes(self, schema: Schema, signature: Signature) -> list[str]:
        strays = sorted(self._strays)
        return [f"files that are not pictures in a class: {listing(strays)}"] if strays else []

    def _scan(self, prefix: str, above: set[Path]) -> None:
        with os.scandir(self._folder / prefix) as entries:
            for entry in entries:
                if is_hidden(entry.name):
                    continue
                if not entry.is_dir():
                    wanted = prefix and has_picture_suffix(entry.name)
                    (self._files if wanted else self._strays).append(prefix + entry.name)
                elif (real := Path(entry).resolve()) not in above:  # a link may lead in a circle
                    self._scan(f"{prefix}{entry.name}/", above | {real})
