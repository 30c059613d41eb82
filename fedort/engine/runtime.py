"""ONNX Runtime, imported without PyTorch, and set up the same way everywhere."""

import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from fedort.core.errors import FedortError, InputError
from fedort.engine import kernels, wheels

CPU = "CPUExecutionProvider"

P = ParamSpec("P")
T = TypeVar("T")

_turn: "threading.RLock | None" = None


def _import_onnxruntime() -> Any:
    """Import onnxruntime without PyTorch.

    The training wheel tries ORTModule on import, which loads PyTorch wherever that is installed.
    """
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or newer stock wheels report to Microsoft
    probe = "onnxruntime.training.ortmodule"
    sys.modules.setdefault(probe, None)  # type: ignore[arg-type]
    try:
        onnxruntime = wheels.import_runtime("onnxruntime")
        from onnxruntime import InferenceSession  # noqa: F401  (uninstalling one of two wheels leaves a husk)
    except ImportError as error:
        raise FedortError(f"onnxruntime cannot be imported ({error}). Run: {wheels.mend()}") from None
    finally:
        if sys.modules[probe] is None:
            del sys.modules[probe]
    return onnxruntime


ort: Any = _import_onnxruntime()
VERSION = tuple(map(int, ort.__version__.split(".")[:2]))


def has_training() -> bool:
    """Whether this is the training wheel.

    Asks the binary, since the Python files of a wheel that was overwritten stay behind.
    """
    return hasattr(ort.capi._pybind_state, "CheckpointState")


def require_training(purpose: str, way_out: str) -> None:
    if not has_training():
        raise InputError(
            f"{purpose} needs ONNX Runtime's training wheel, {wheels.why_no_training()}. {way_out}"
        )


def training_module(name: str) -> Any:
    """A part of `onnxruntime.training`, whose own `__init__` needs PyTorch for parts that we do not use.

    That `__init__` is put off until someone asks for a name that only it defines.
    """
    parent = "onnxruntime.training"
    require_training(f"{parent}.{name}", "fedort doctor shows what works here")
    if parent not in sys.modules:
        spec = importlib.util.find_spec(parent)
        if spec is None or spec.loader is None:
            raise FedortError(f"onnxruntime is incomplete: it lacks {parent}. Run: {wheels.mend()}")
        package, loader = importlib.util.module_from_spec(spec), spec.loader

        def finish_importing(attribute: str) -> Any:
            if attribute.startswith("__") and attribute != "__all__":
                raise AttributeError(attribute)
            if attribute != "__all__" and importlib.util.find_spec(f"{parent}.{attribute}"):
                return importlib.import_module(f"{parent}.{attribute}")
            del package.__getattr__
            loader.exec_module(package)
            return getattr(package, attribute)

        vars(package)["__getattr__"] = finish_importing
        sys.modules[parent] = ort.training = package
    return importlib.import_module(f"{parent}.{name}")


def session_options(threads: int, optimize: bool = True, with_kernels: bool = False) -> Any:
    """The options for every session. Zero threads means one for each core."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # failures come back as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # ORT's arena reuses memory anyway. Planning that ahead can take ORT 1.19 a minute, with many tensors,
    # and a pattern from the first run is allocated beside that run's own memory.
    options.enable_mem_reuse = options.enable_mem_pattern = False
    if with_kernels and (library := kernels.library()):
        options.register_custom_ops_library(str(library))
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def cpu_session(model: str | bytes, threads: int, optimize: bool = True) -> Any:
    return session_on(CPU, model, session_options(threads, optimize))


def session_on(
    provider: str, model: str | bytes, options: Any, is_added: bool = False, **settings: int
) -> Any:
    """A session on this provider. Unlike ORT's own, it fails rather than fall back to another.

    A plug-in's provider is added to the options beforehand.
    """
    providers = None if is_added else [CPU] if provider == CPU else [(provider, settings), CPU]
    session = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
    session.disable_fallback()  # older versions do not know that argument
    if provider not in session.get_providers():
        raise FedortError(f"{provider} did not start; fedort doctor may say why")
    return session


def take_turns() -> None:
    """From now on, let only one thread at a time into the functions that are marked `in_turn`."""
    global _turn
    _turn = _turn or threading.RLock()


def in_turn(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function that works on the device. WebGPU's plug-in fails if two threads do so at once."""

    @wraps(function)
    def call(*arguments: P.args, **named: P.kwargs) -> T:
        if _turn is None:
            return function(*arguments, **named)
        with _turn:
            return function(*arguments, **named)

    return call


@in_turn
def run_session(session: Any, feeds: Mapping[str, Any], outputs: Sequence[str]) -> list[Any]:
    """`session.run`, without its check of the inputs' names in Python, which takes quadratic time."""
    return list(session._sess.run(list(outputs), feeds, None))


def gist(error: Exception) -> str:
    """ORT's message on one line, without its status codes and C++ locations."""
    text = " ".join(str(error).split())
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", text)
    text = re.sub(r"\S*\.(cc|h):\d+ (.*?\)( const)?( \[with .*?\])? |\w+ )", "", text)
    return text[:400]
