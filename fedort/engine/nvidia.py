"""What NVIDIA's driver says of this machine's GPUs. It needs no onnxruntime, and takes no GPU memory."""

import ctypes
import sys
from typing import NamedTuple

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE
_MAJOR, _MINOR = 75, 76  # the attributes that give the compute capability


class Card(NamedTuple):
    """One GPU."""

    name: str
    memory: int
    capability: tuple[int, int]
    cuda: int  # the newest version that its driver runs, as 12040 for 12.4

    @property
    def runs_cuda_13(self) -> bool:
        return self.cuda >= 13000 and self.capability >= (7, 5)


def cards() -> list[Card]:
    """The GPUs, in CUDA's order. OSError says why there are none."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise OSError(f"this machine has no NVIDIA driver ({_DRIVER} was not found)") from None

    def ask(function: str, *arguments: int) -> int:
        getattr(driver, function)(ctypes.byref(answer := ctypes.c_int()), *arguments)
        return answer.value

    if (status := driver.cuInit(0)) not in (0, _NO_DEVICE):
        raise OSError(f"NVIDIA's driver did not start (CUDA error {status}); nvidia-smi may say why")
    found = []
    for device in (ask("cuDeviceGet", number) for number in range(ask("cuDeviceGetCount"))):
        driver.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory := ctypes.c_size_t()), device)
        capability = ask("cuDeviceGetAttribute", _MAJOR, device), ask("cuDeviceGetAttribute", _MINOR, device)
        found.append(Card(name.value.decode(), memory.value, capability, ask("cuDriverGetVersion")))
    if not found:
        raise OSError("NVIDIA's driver shows no GPU; look at nvidia-smi and CUDA_VISIBLE_DEVICES")
    return found
