"""A bundle's graphs, loaded after they have been edited, with their constants left where they lie."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

from fedort.engine.compute import Compute
from fedort.engine.cuda_graphs import use_oldest_opset
from fedort.engine.runtime import open_session, ort, session_options
from fedort.store.bundle import CONSTANTS, Bundle

# From this version on, ORT can be told where the constants are. Later ones refuse a link to them.
_TAKES_A_FOLDER = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 21)


def read_graph(bundle: Bundle, name: str, compute: Compute) -> onnx.ModelProto:
    """A graph in the form that suits the device."""
    model = onnx.load_model(bundle.folder / bundle.graph_file(name, compute.forms), load_external_data=False)
    if compute.gpu is not None:
        use_oldest_opset(model)
    return model


@contextmanager
def beside_constants(model: onnx.ModelProto, bundle: Bundle) -> Iterator[Path]:
    """The path of a temporary copy of the model, beside a link to the bundle's constants."""
    with tempfile.TemporaryDirectory(prefix="fedort-") as scratch:
        (path := Path(scratch, "model.onnx")).write_bytes(model.SerializeToString())
        path.with_name(CONSTANTS).symlink_to((bundle.folder / CONSTANTS).absolute())
        yield path


def graph_session(model: onnx.ModelProto, bundle: Bundle, compute: Compute, optimize: bool = True) -> Any:
    options = session_options(compute.threads, optimize and bundle.index.optimize, with_kernels=True)
    if _TAKES_A_FOLDER:
        folder = str(bundle.folder.resolve())
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        return open_session(model.SerializeToString(), options, compute.gpu)
    with beside_constants(model, bundle) as path:
        return open_session(str(path), options, compute.gpu)
