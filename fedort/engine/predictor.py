"""Run a trained model."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec.structs import replace

from fedort.core.arguments import checked
from fedort.core.arrays import Array
from fedort.core.errors import FedortError, InputError, listing, suggestion
from fedort.core.signature import Field
from fedort.data.dataset import Dataset
from fedort.data.queries import as_trained, read_query
from fedort.data.schema.conform import conform_array
from fedort.data.text.padding import trimmed
from fedort.engine.compute import Compute
from fedort.engine.faults import machine_error, run_error
from fedort.engine.gpu.availability import obstacle
from fedort.engine.gpu.device import named_gpu
from fedort.engine.runtime import gist, in_turn, ort, session_on, session_options
from fedort.store.bundle import Bundle
from fedort.store.export import trained_model
from fedort.store.onnx_files import SplitModel, read_onnx
from fedort.store.pins import recorded_pins
from fedort.store.run import BUNDLE, RoundChoice, Run, read_layout, read_schema
from fedort.store.schemas import read_record

_NEWEST_IR = 10  # that ORT 1.19 loads; later versions only add number formats


@checked
class Predictor:
    """Runs a run's model, or any ONNX model, on NumPy arrays or DLPack tensors such as PyTorch's.

    Call it with the inputs in order, by name, or as one dict. It returns one output, or a dict of several,
    as the kind of array that it was given. A model with a fixed batch size is run a batch at a time.
    An input that `model.inputs` pinned has that value, unless it is given by name.

    If the model records a schema, arrays are preprocessed as in training. It then also takes a table (a path,
    a frame, or rows as dicts) or pictures (paths or Pillow images), and `classes` names the classes in order.
    """

    def __init__(
        self,
        source: Run | onnx.ModelProto | str | os.PathLike[str],
        *,
        round: RoundChoice = None,
        provider: str = "cpu",
        threads: int = 0,
    ) -> None:
        if not isinstance(source, Run | onnx.ModelProto) and Path(source).is_dir():
            source = Run(source)
        if isinstance(source, Run):
            bundle, self._name = Bundle.open(source.folder / BUNDLE), str(source.folder)
            split = trained_model(
                bundle,
                bundle.manifest.join(source.weights(round)),
                read_schema(source.folder),
                read_layout(source.folder),
            )
        else:
            self._name = "the model" if isinstance(source, onnx.ModelProto) else os.fspath(source)
            if round is not None:
                raise InputError(f"{self._name}: round applies to a run, not to an ONNX file")
            split = (
                SplitModel.of(source) if isinstance(source, onnx.ModelProto) else read_onnx(Path(source))[0]
            )
        model, self._weights = (split.whole(), {}) if split.fits_a_message else split.with_inputs()
        model.ir_version = min(model.ir_version, _NEWEST_IR)
        open_on_provider, options = _opener(provider), session_options(threads)
        try:
            self._session = open_on_provider(model.SerializeToString(), options)
        except FedortError:
            raise
        except Exception as error:  # ORT's errors share no narrower base
            message = f"{self._name}: ONNX Runtime {ort.__version__} cannot load it: {gist(error)}"
            raise machine_error(error) or InputError(message) from None

        self._pins = {pin.name: pin for pin in recorded_pins(model, self._name)}
        self.input_names: list[str] = [
            v.name for v in self._session.get_inputs() if v.name not in self._pins | self._weights
        ]
        self.output_names: list[str] = [value.name for value in self._session.get_outputs()]
        self._types = {value.name: value.type.tensor_type for value in model.graph.input}
        first = self._types[self.input_names[0]].shape.dim
        self._fixed_batch = max(first[0].dim_value, 0) if first else 0
        record = read_record(model, self._name)
        self._schema, self._layout = record.schema, record.layout
        self.classes: list[Any] | None = list(record.schema.classes or ()) or None
        self._inputs = tuple(self._field(name) for name in self.input_names)
        self._as_trained = (
            replace(self._inputs[0], shape=record.shape or self._inputs[0].shape),
            *self._inputs[1:],
        )

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        ordered = list(inputs)
        if len(ordered) == 1 and not named and (data := self._query(ordered[0])):
            return self._named(self._run(self._batch(data, slice(None)), {}))
        if len(ordered) == 1 and isinstance(ordered[0], Mapping):
            named |= ordered.pop()
        unpinned = {name: np.asarray(named.pop(name)) for name in self._pins.keys() & named.keys()}
        given = dict(zip(self.input_names, ordered, strict=False)) | named
        if set(given) != set(self.input_names) or len(given) != len(ordered) + len(named):
            raise InputError(f"{self._name}: the model takes {listing(self.input_names)}, each once")
        feeds = {field.name: self._conform(field, given[field.name]) for field in self._inputs}
        outputs = self._run(feeds, unpinned)
        return self._named([_like(given[self.input_names[0]], output) for output in outputs])

    def batches(self, data: Any, size: int = 256) -> Iterator[dict[str, Any]]:
        """The outputs by name for a table or for pictures, so many examples at a time."""
        if (inputs := self._query(data)) is None:
            raise InputError(f"{self._name}: give a table or pictures; for arrays, call the Predictor itself")
        for at in range(0, len(inputs), size):
            yield dict(
                zip(self.output_names, self._run(self._batch(inputs, slice(at, at + size)), {}), strict=True)
            )

    def _batch(self, data: Dataset, rows: slice) -> Mapping[str, Array]:
        return trimmed(data.take(rows), data.schema, self._inputs).arrays

    def _named(self, results: Sequence[Any]) -> Any:
        return results[0] if len(results) == 1 else dict(zip(self.output_names, results, strict=True))

    def _field(self, name: str) -> Field:
        declared = self._types[name]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type or onnx.TensorProto.STRING)
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim[1:])
        return Field(name, dtype.name, shape)

    def _query(self, value: Any) -> Dataset | None:
        by_input = isinstance(value, Mapping) and (
            set(value) - self._pins.keys() == set(self.input_names)
            or not (self._schema.features or self._schema.tokenizer)
        )
        if by_input or self._inputs[0].dtype == "object":  # a model of text takes strings as they are
            return None
        return read_query(value, self._schema, self._as_trained, self._layout)

    def _conform(self, field: Field, value: Any) -> Array:
        if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
            value = value.detach().cpu() if hasattr(value, "detach") else value  # PyTorch exports no gradient
            is_bfloat16 = str(getattr(value, "dtype", "")) == "torch.bfloat16"  # which NumPy lacks
            value = np.from_dlpack(value.float() if is_bfloat16 else value)
        place = f"input {field.name}"
        if field is self._inputs[0] and self._schema.preprocesses:
            raw = conform_array(value, field, place, raw=True)
            return as_trained(Dataset({field.name: raw}, place), self._schema, self._as_trained).arrays[
                field.name
            ]
        if not self._types[field.name].shape.dim or np.dtype(field.dtype).kind not in "biuf":
            return np.asarray(value, field.dtype)
        return conform_array(value, field, place)

    def _run(self, feeds: Mapping[str, Array], unpinned: Mapping[str, Array]) -> Sequence[Any]:
        count, size = len(np.atleast_1d(feeds[self.input_names[0]])), self._fixed_batch
        pinned = {
            name: unpinned.get(name, pin.array(size or count)).astype(self._field(name).dtype, order="C")
            for name, pin in self._pins.items()
        }
        if size in (0, count):
            return self._run_once(pinned | dict(feeds))
        # The last batch is filled up with repeats, whose results are dropped.
        rows = np.resize(np.arange(count), (-(-count // size), size))
        batches = [self._run_once(pinned | {name: a[part] for name, a in feeds.items()}) for part in rows]
        if any(np.shape(output)[:1] != (size,) for output in batches[0]):
            raise InputError(f"{self._name}: the model takes exactly {size} examples at a time, not {count}")
        return [np.concatenate(parts)[:count] for parts in zip(*batches, strict=True)]

    @in_turn
    def _run_once(self, feeds: Mapping[str, Array]) -> Sequence[Any]:
        try:
            return list(self._session.run(None, {**feeds, **self._weights}))
        except Exception as error:
            raise run_error(self._name, error) from None


def _opener(name: str) -> Callable[[bytes, Any], Any]:
    """What opens a session on an execution provider, given ORT's name or a short form such as `cuda:1`."""
    short = name.removesuffix("ExecutionProvider").lower()
    if short == "auto":
        short = Compute(device=short).resolved().device
    if gpu := named_gpu(short):
        if reason := obstacle(gpu):
            raise InputError(f"provider {name}: {reason}")
        return gpu.open_session
    available = {
        full.removesuffix("ExecutionProvider").lower(): full for full in ort.get_available_providers()
    }
    if short not in available:
        raise InputError(f"this onnxruntime has no {name} provider; {suggestion(short, available)}")
    return partial(session_on, available[short])


def _like(example: Any, output: Any) -> Any:
    """The output as an array of the example's library, and on its device."""
    if (
        isinstance(example, np.ndarray)
        or not hasattr(example, "__dlpack__")
        or not isinstance(output, np.ndarray)
    ):
        return output
    if hasattr(example, "__array_namespace__"):
        return example.__array_namespace__().from_dlpack(output)
    packages = (sys.modules[kind.__module__.partition(".")[0]] for kind in type(example).__mro__)
    library = next((package for package in packages if hasattr(package, "from_dlpack")), None)
    result = output if library is None else library.from_dlpack(output)
    return result.to(example.device) if hasattr(result, "to") else result
