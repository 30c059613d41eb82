"""ORT's errors as fedort's, with the blame where it belongs: on the data, or on the machine."""

import re
from contextlib import ContextDecorator

from fedort.core.errors import FedortError, InputError
from fedort.engine.runtime import gist, ort
from fedort.store.bundle import SHAPE_CHECK

GPU_FAILURE = re.compile(
    r"(CU(DA|DNN|DNN_FE|BLAS|RAND|FFT) (failure|error)|Unable to find a valid cuDNN"
    r"|WebGPU (device|validation))[^;\n]*"
)
_NO_MEMORY = re.compile(r"Failed to allocate memory|bad.alloc|out of memory|ALLOC_FAILED|Available memory of")


class EngineError(FedortError):
    """ORT failed, through no fault of the data."""


def machine_error(error: Exception) -> EngineError | None:
    """The error as an EngineError, if memory ran out or the GPU failed. Only ORT's words tell that."""
    if isinstance(error, MemoryError) or _NO_MEMORY.search(str(error)):
        return EngineError("ONNX Runtime ran out of memory; try smaller batches, or fewer workers")
    if failure := GPU_FAILURE.search(str(error)):
        return EngineError(f"the GPU failed: {failure[0].strip(' .')}. fedort doctor may say why")
    return None


def run_error(source: str, error: Exception) -> FedortError:
    """The error for a graph that failed on data. Free sizes can only be judged by running it."""
    if fault := machine_error(error):
        return fault
    if mismatch := re.search(f"{SHAPE_CHECK}([^']+)'", str(error)):
        return InputError(f"{source}: array {mismatch[1]} does not have the shape of the model's output")
    return InputError(f"{source}: the model cannot run on this data: {gist(error)}")


class trying_to(ContextDecorator):
    """Reports ORT's errors as the machine's fault, around work in which the data has no part.

    It is a class because a generator would slow a small client's round.
    """

    def __init__(self, action: str) -> None:
        self._action = action

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # ORT's errors share no narrower base.
        if isinstance(error, Exception) and not isinstance(error, FedortError | OSError):
            message = f"ONNX Runtime {ort.__version__} cannot {self._action}: {gist(error)}"
            raise machine_error(error) or EngineError(message) from None
