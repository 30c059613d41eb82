"""The model that a program passes beside the experiment: an ONNX model in memory, or a PyTorch module."""

import hashlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from fedort.config.experiment import PASSED, PathLike
from fedort.config.settings import ModelSettings
from fedort.core.arguments import refusal
from fedort.core.errors import ArgumentError, InputError
from fedort.preparation.identity import model_identity
from fedort.rounds.personal import personal_names
from fedort.store.bundle import Bundle
from fedort.store.export import read_template, trained_values
from fedort.store.journal import Journal
from fedort.store.modules import Module, as_array, tensors_of, unwrapped
from fedort.store.run import Run, read_bundle, read_checkpoint

Model = onnx.ModelProto | Module | PathLike

_PATH, _GRAPH = "model.path", "the module's graph"  # keys of a run's identity


class GivenModel:
    """Where a run's model comes from. This base is the experiment's own, or that of another `path`."""

    def __init__(self, path: str | None = None) -> None:
        self.overrides = {} if path is None else {_PATH: path}

    @contextmanager
    def on_disk(self, settings: ModelSettings) -> Iterator[ModelSettings]:
        """The settings, with a path at which the model can be read meanwhile."""
        if settings.path == PASSED:
            raise InputError("the experiment's model was passed in Python; pass it again, as model=")
        yield settings

    def identity(self, settings: ModelSettings, bundle: Bundle, journal: Journal) -> dict[str, Any]:
        """The model's part of the run's identity, given the settings from `on_disk`."""
        return model_identity(settings, bundle)

    def take_result(self, run: Run) -> None:
        """Called when the run has ended."""


class OnnxModel(GivenModel):
    """An ONNX model in memory. It has the identity of the file that `onnx.save` would write."""

    def __init__(self, model: onnx.ModelProto, name: str = "the model") -> None:
        super().__init__(PASSED)
        self._name = name
        if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
            raise InputError(f"{name}: its external data was not loaded; pass the path of its file instead")
        try:
            self._content = model.SerializeToString()
        except Exception as error:  # each of protobuf's implementations has its own
            raise InputError(f"{name}: it cannot be serialized ({error}); the limit is 2 GiB") from None

    @contextmanager
    def on_disk(self, settings: ModelSettings) -> Iterator[ModelSettings]:
        with tempfile.TemporaryDirectory(prefix="fedort-") as scratch:
            (path := Path(scratch, "model.onnx")).write_bytes(self._content)
            try:
                yield replace(settings, path=str(path))
            except InputError as error:
                error.args = (str(error).replace(str(path), self._name),)
                raise


class TorchModel(OnnxModel):
    """A PyTorch module, which is exported at once, and gets the trained weights when the run ends."""

    def __init__(self, module: Module, example_input: Any) -> None:
        from fedort.preparation.pytorch.export import export_module

        self._module = unwrapped(module)
        name = type(self._module).__name__
        try:
            export = export_module(self._module, example_input)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error.__cause__
        super().__init__(export.model, name)
        self._ties, self._is_random = export.ties, export.is_random_in_evaluation
        self._graph = _digest_without_values(export.model)

    @contextmanager
    def on_disk(self, settings: ModelSettings) -> Iterator[ModelSettings]:
        if settings.head:
            raise InputError(
                f"model.head would make a layer that does not fit into {self._name}; replace the module's "
                "last layer in PyTorch instead"
            )
        settings = replace(
            settings,
            tie=(*self._ties, *(settings.tie or ())) or None,
            untie=settings.untie or ("*",),  # the module's ties are known, so equal values are not one
            random=settings.random or ("always" if self._is_random else "training"),
        )
        with super().on_disk(settings) as located:
            yield located

    def identity(self, settings: ModelSettings, bundle: Bundle, journal: Journal) -> dict[str, Any]:
        """A module that holds one of the run's rounds is the model that the run began with."""
        identity = super().identity(settings, bundle, journal) | {_GRAPH: self._graph}
        before = journal.settled.identity if journal.settled else {}
        if _GRAPH not in before or before[_PATH] == identity[_PATH]:
            return identity
        refused, run = f"{journal.folder}: cannot resume: {self._name}", Run(journal.folder)
        if before[_GRAPH] != self._graph:
            raise InputError(
                f"{refused} has other layers, layers' modes, requires_grad or input shapes than the run "
                "began with, or PyTorch now exports it differently. Undo that, or start a new run in another "
                "folder"
            )
        if not self._holds_a_round(run, journal.checkpoints.rounds()):
            raise InputError(
                f"{refused} holds neither the weights that the run began with nor those of a round that it "
                f"keeps. To go on with the run, first call fedort.{run!r}.load_into(module), which replaces "
                "them. To train from these weights, start a new run in another folder"
            )
        return identity | {_PATH: before[_PATH]}

    def take_result(self, run: Run) -> None:
        if run.kept_rounds:
            run.load_into(self._module)

    def _holds_a_round(self, run: Run, kept: list[int]) -> bool:
        """Whether the module has the weights of a round, with any client's personal parameters."""
        bundle, tensors = read_bundle(run.folder), tensors_of(self._module)
        initializers = read_template(bundle)[1]
        initial = {name: values() for name, values in initializers.items() if name in tensors}
        held = {name: as_array(tensors[name]) for name in initial}
        personal = personal_names(bundle.manifest, run.experiment["strategy"]["personal"])

        def holds(number: int) -> bool:
            try:
                weights = read_checkpoint(run.folder, number).weights.copy()
            except InputError:  # resuming deals with a damaged round
                return False
            for name in personal:  # NaN marks whatever is made from them
                bundle.manifest.split(weights)[name][...] = np.nan
            values = trained_values(bundle, weights, initializers)
            return all(
                np.all(np.isnan(value := values[name]().astype(initial[name].dtype)) | (value == held[name]))
                for name in held
            )

        return any(map(holds, [*reversed(kept), 0]))


def given_model(model: Model | None, example_input: Any, place: str) -> GivenModel:
    """What the arguments `model` and `example_input` of the function `place` stand for."""
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    if torch and isinstance(model, torch.nn.Module):
        if example_input is None:
            raise InputError(f"{place}: a module is exported by running it, so pass example_input=x[:2] too")
        return TorchModel(model, example_input)
    if not isinstance(model, onnx.ModelProto | str | os.PathLike | None):
        raise refusal(place, "model", Model | None, model)
    if example_input is not None:
        error = ArgumentError(f"{place}: example_input takes a value only when the model is a PyTorch module")
        error.value = example_input
        raise error
    if isinstance(model, onnx.ModelProto):
        return OnnxModel(model)
    return GivenModel(None if model is None else str(Path(model).expanduser().absolute()))


def _digest_without_values(model: onnx.ModelProto) -> str:
    """The digest of a graph without its initializers' values, which this removes."""
    for tensor in model.graph.initializer:
        tensor.ClearField("raw_data")
    return "sha256:" + hashlib.sha256(model.graph.SerializeToString()).hexdigest()
