"""A bundle's graphs, loaded after they have been edited, with their constants left where they lie."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from fedort.core.files import scratch_folder
from fedort.engine.compute import Compute
from fedort.engine.gpu.rewrites import for_gpu
from fedort.engine.runtime import VERSION, ort, session_options
from fedort.store.bundle import CONSTANTS, INDEX, Bundle
from fedort.store.onnx_files import external_array

# From this version on, ORT can be told where the constants are. Later ones refuse a link to them.
_TAKES_A_FOLDER = VERSION >= (1, 21)


def read_graph(bundle: Bundle, name: str, compute: Compute) -> onnx.ModelProto:
    """A graph in the form that suits the device."""
    return onnx.load_model(bundle.folder / bundle.graph_file(name, compute.forms), load_external_data=False)


@contextmanager
def beside_constants(model: onnx.ModelProto, bundle: Bundle) -> Iterator[Path]:
    """The path of a temporary copy of the model, beside a link to the bundle's constants."""
    with scratch_folder() as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(model.SerializeToString())
        path.with_name(CONSTANTS).symlink_to((bundle.folder / CONSTANTS).absolute())
        yield path


def for_device(
    model: onnx.ModelProto, bundle: Bundle, compute: Compute, options: Any
) -> tuple[onnx.ModelProto, list[Any]]:
    """The model to load with these options, and values that must live as long as its session.

    On a CPU, ORT would repack each frozen matrix into memory of its own, for the forward pass and again for
    the backward pass. A large model's are declared as inputs too, which stops that, and share one mapping.
    """
    if gpu := compute.gpu:
        # That fusion would put the lopsided padding back into a pool.
        options.add_session_config_entry("optimization.disable_specified_optimizers", "Pad_Fusion")
        gpu.api.spare(model := for_gpu(model, gpu.api.lacks), options)
        return model, []
    if not bundle.is_large:
        return model, []
    (copy := onnx.ModelProto()).CopyFrom(model)
    values = []
    for tensor in copy.graph.initializer:
        if tensor.external_data and len(tensor.dims) == 2:
            copy.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            if tensor.data_type != onnx.TensorProto.BFLOAT16:  # which ORT 1.19 cannot take from NumPy
                values.append(ort.OrtValue.ortvalue_from_numpy(external_array(tensor, bundle.folder / INDEX)))
                options.add_initializer(tensor.name, values[-1])
    return copy, values


def graph_session(
    model: onnx.ModelProto,
    bundle: Bundle,
    compute: Compute,
    optimize: bool = True,
    is_occasional: bool = False,
) -> Any:
    """A session for a graph of the bundle. A large model's occasional one keeps no memory between runs."""
    options = session_options(compute.threads, optimize and bundle.index.optimize, with_kernels=True)
    options.enable_cpu_mem_arena = not (is_occasional and bundle.is_large)
    model, shared = for_device(model, bundle, compute, options)
    if _TAKES_A_FOLDER:
        folder = str(bundle.folder.resolve())
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        session = compute.open_session(model.SerializeToString(), options)
    else:
        with beside_constants(model, bundle) as path:
            session = compute.open_session(str(path), options)
    session.shared_constants = shared
    return session
