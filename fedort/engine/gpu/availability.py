"""Whether a GPU can be used, and if not, why. ORT itself would fall back to the CPU with only a log line."""

import os
import re
import subprocess
import tempfile
from contextlib import suppress
from functools import cache

from fedort.core.processes import cause_of_death, reap, spawn
from fedort.engine.faults import GPU_FAILURE
from fedort.engine.gpu.adapter import Absent
from fedort.engine.gpu.device import APIS, Gpu
from fedort.engine.runtime import gist, ort

PATIENCE = 120.0  # seconds for the trial, in which a driver may have to compile kernels
CHECKS = "FEDORT_GPU_CHECKS"  # 0 leaves out the trial, and each model's comparison with the CPU


def checks_are_on() -> bool:
    return os.environ.get(CHECKS) != "0"


@cache
def obstacle(gpu: Gpu) -> str | None:
    """Why this GPU cannot be used, with the way out, or None if it can."""
    try:
        adapters = gpu.api.adapters()
    except Absent as absent:
        return str(absent)
    if gpu.number >= len(adapters):
        return f"the last GPU here is {Gpu(gpu.api, len(adapters) - 1)}"
    if (adapter := adapters[gpu.number]).unfit:
        return f"{adapter.name}: {adapter.unfit}"
    return failure_in_trial(gpu) if checks_are_on() else None


def best_gpu() -> Gpu | None:
    """The first real GPU that works, if there is one."""
    for gpu in (Gpu(api, 0) for api in APIS.values()):
        with suppress(Absent):
            if not gpu.adapter.is_software and not obstacle(gpu):
                return gpu
    return None


def failure_in_trial(gpu: Gpu) -> str | None:
    """Try the device in a child process, since ORT can crash over it, and names a cause only in its log."""
    with tempfile.TemporaryFile() as log:
        child = spawn("fedort.engine.gpu.trial", [gpu], errors=log)
        try:
            if not child.wait(PATIENCE):
                return None
        except subprocess.TimeoutExpired:
            return f"a trial of it did not end within {PATIENCE:g} s"
        finally:
            reap(child)
        log.seek(0)
        said = re.sub(r"\x1b\[[\d;]*m", "", log.read().decode(errors="replace"))
    if missing := re.findall(r"(lib[\w.-]+): cannot open shared object", said):
        way_out = "install it, or add its folder to LD_LIBRARY_PATH"
        return f"onnxruntime {ort.__version__} needs {missing[-1]}; {way_out}"
    cause = GPU_FAILURE.search(said)
    words = cause[0].strip() if cause else gist(Exception(said.strip().rpartition("\n")[2]))
    return f"a trial of it {cause_of_death(child)}: {words or 'it gave no reason'}"
