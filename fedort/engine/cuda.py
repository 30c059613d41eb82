"""Whether CUDA can be used, and if not, why. ORT itself would fall back to the CPU with only a log line."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO

import numpy as np
import onnx.parser

from fedort.engine import wheels
from fedort.engine.runtime import CUDA, gist, open_session, ort, session_options

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_PROBE = (
    '<ir_version: 8, opset_import: ["" : 18]> probe (float[1, 1] x) => (float[1, 1] y) {y = MatMul(x, x)}'
)


@cache
def obstacle(gpu: int) -> str | None:
    """What stands in the way of this device, with the way out."""
    if CUDA not in ort.get_available_providers():
        return (
            f"onnxruntime {ort.__version__} here was built without CUDA. "
            f"For an NVIDIA GPU, run: {wheels.swap_to(wheels.STOCK_CUDA)}"
        )
    return _driver_obstacle(gpu) or provider_obstacle(gpu)


def gpu_count() -> int:
    """How many devices NVIDIA's driver shows. OSError says why there are none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise OSError("this machine has no NVIDIA driver (libcuda.so.1 was not found)") from None
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise OSError(f"NVIDIA's driver did not start (CUDA error {status}); nvidia-smi may say why")
    if not count.value:
        raise OSError("NVIDIA's driver shows no GPU; look at nvidia-smi and CUDA_VISIBLE_DEVICES")
    return count.value


def provider_obstacle(gpu: int) -> str | None:
    """Multiply two numbers there. ORT names a missing library only in its log."""
    with tempfile.TemporaryFile() as log:
        try:
            with _output_to(log):
                getattr(ort, "preload_dlls", lambda: None)()  # those of NVIDIA's own wheels, from ORT 1.21 on
                model = onnx.parser.parse_model(_PROBE).SerializeToString()
                open_session(model, session_options(1), gpu).run(None, {"x": np.ones((1, 1), np.float32)})
        except Exception as error:  # ORT's errors share no narrower base
            log.seek(0)
            said = log.read().decode(errors="replace")
            if missing := re.findall(r"(lib[\w.-]+): cannot open shared object", said):
                way_out = "install it, or add its folder to LD_LIBRARY_PATH"
                return f"onnxruntime {ort.__version__} needs {missing[-1]}; {way_out}"
            return f"CUDA did not start: {gist(Exception(said.strip() or error))}"
    return None


def _driver_obstacle(gpu: int) -> str | None:
    try:
        count = gpu_count()
    except OSError as error:
        return f"{error}. The CPU works: use --device cpu"
    return None if gpu < count else f"the last GPU here is cuda:{count - 1}"


@contextmanager
def _output_to(file: IO[bytes]) -> Iterator[None]:
    """Native code's too."""

    def point(targets: dict[int, int]) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        for stream, target in targets.items():
            os.dup2(target, stream)

    saved = {stream: os.dup(stream) for stream in (1, 2)}
    point(dict.fromkeys(saved, file.fileno()))
    try:
        yield
    finally:
        point(saved)
        for copy in saved.values():
            os.close(copy)
