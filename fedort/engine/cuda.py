"""Whether CUDA can be used, and if not, why. ORT itself would fall back to the CPU with only a log line."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache

from fedort.core.processes import cause_of_death, reap, spawn
from fedort.engine import wheels
from fedort.engine.faults import GPU_FAILURE
from fedort.engine.runtime import CUDA, gist, has_training, ort

PATIENCE = 120.0  # seconds for the trial, in which a driver may have to compile kernels

_NO_DEVICE = 100  # CUDA_ERROR_NO_DEVICE


@cache
def obstacle(gpu: int) -> str | None:
    """Why this GPU cannot be used, with the way out, or None if it can."""
    return absence(gpu) or provider_obstacle(gpu)


def absence(gpu: int) -> str | None:
    """Why there is nothing to try: the wheel has no CUDA, or the machine no such device."""
    if CUDA not in ort.get_available_providers():
        way_out = wheels.how_to_get_cuda(has_training())
        return f"onnxruntime {ort.__version__} here was built without CUDA. {way_out}"
    try:
        count = gpu_count()
    except OSError as error:
        return f"{error}. The CPU works: use --device cpu"
    return None if gpu < count else f"the last GPU here is cuda:{count - 1}"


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
    """Try the device in a child process, since ORT can crash over it, and names a cause only in its log."""
    with tempfile.TemporaryFile() as log:
        child = spawn("fedort.engine.cuda_probe", [gpu], errors=log)
        try:
            if not child.wait(PATIENCE):
                return None
        except subprocess.TimeoutExpired:
            return f"a trial of CUDA did not end within {PATIENCE:g} s. nvidia-smi may say why"
        finally:
            reap(child)
        log.seek(0)
        said = re.sub(r"\x1b\[[\d;]*m", "", log.read().decode(errors="replace"))
    if missing := re.findall(r"(lib[\w.-]+): cannot open shared object", said):
        way_out = "install it, or add its folder to LD_LIBRARY_PATH"
        return f"onnxruntime {ort.__version__} needs {missing[-1]}; {way_out}"
    cause = GPU_FAILURE.search(said)
    words = cause[0].strip() if cause else gist(Exception(said.strip().rpartition("\n")[2]))
    return f"a trial of CUDA {cause_of_death(child)}: {words or 'it gave no reason'}. nvidia-smi may say more"
