"""Finds fedort's own operators for x86-64, which are compiled as it is installed, if that can be done."""

import ctypes
import os
import platform
from contextlib import suppress
from functools import cache
from pathlib import Path

SWITCH = "FEDORT_KERNELS"  # 0 leaves them out
_INSTRUCTION_SETS = ("avx512", "avx2")  # the quickest first
# What a Pointwise program may do, in the order of kernels/pointwise.c.
OPERATIONS = ("Constant", "Add", "Sub", "Mul", "Div", "Relu", "Clip", "Sigmoid", "Tanh", "Erf")
RELU = [OPERATIONS.index("Relu"), 0, 0]


def library() -> Path | None:
    """The library to use, if there is one."""
    return None if os.environ.get(SWITCH) == "0" else next(iter(usable_libraries()), None)


@cache
def usable_libraries() -> list[Path]:
    usable = []
    for name in _INSTRUCTION_SETS:
        path = Path(__file__).with_name(f"kernels_{name}.so")
        with suppress(OSError):
            usable += [path] * bool(ctypes.CDLL(str(path)).runs_here())
    return usable


def absence() -> str:
    """Why there is no library to use."""
    if os.environ.get(SWITCH) == "0":
        return f"{SWITCH}=0 has switched them off"
    if platform.machine() != "x86_64" or any(Path(__file__).parent.glob("kernels_*.so")):
        return "they need Linux or macOS on x86-64 with AVX2"
    return "they were not compiled. Install GCC or Clang, and then fedort again"
