"""NVIDIA's GPUs, through a CUDA wheel of onnxruntime."""

import ctypes
import io
from contextlib import redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

from fedort.engine import nvidia, wheels
from fedort.engine.gpu.adapter import Absent, Adapter
from fedort.engine.runtime import VERSION, has_training, ort, session_on

PROVIDER = "CUDAExecutionProvider"
LACKS = frozenset({"BitShift", "BitwiseXor"})


def adapters() -> list[Adapter]:
    if PROVIDER not in ort.get_available_providers():
        way_out = wheels.how_to_get_cuda(has_training())
        raise Absent(f"onnxruntime {ort.__version__} here was built without CUDA. {way_out}")
    try:
        cards = nvidia.cards()
    except OSError as error:
        raise Absent(f"{error}. The CPU works: use --device cpu") from None
    return [Adapter(card.name, card.memory, unfit=_too_old(card)) for card in cards]


def _too_old(card: nvidia.Card) -> str:
    if VERSION < wheels.FIRST_FOR_CUDA_13 or card.runs_cuda_13:
        return ""
    return (
        f"onnxruntime {ort.__version__} needs CUDA 13, and so NVIDIA's driver 580 and compute capability "
        f"7.5. For this GPU, run: {wheels.install_command('cuda12')}"
    )


def open_session(model: str | bytes, options: Any, number: int) -> Any:
    return session_on(PROVIDER, model, options, device_id=start(number))


def start(number: int) -> int:
    _load_libraries()
    return number


@cache
def _load_libraries() -> None:
    """Load CUDA's libraries from NVIDIA's own wheels, where the system would not look for them."""
    ort.set_default_logger_severity(3)  # or each session warns that CUDA is no plug-in
    if hasattr(ort, "preload_dlls"):
        with redirect_stdout(io.StringIO()):  # it prints whatever it does not find
            ort.preload_dlls()
        return
    for library in sorted(Path(ort.__file__).parents[1].glob("nvidia/*/lib/libcu*.so.*")):
        with suppress(OSError):  # the trial names any that is missing
            ctypes.CDLL(str(library))
