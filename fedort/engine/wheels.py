"""The wheels that install as `onnxruntime`, of which one folder may hold only one.

So a wheel for a GPU goes into a folder of its own, the runtime folder, which comes first if it exists.
Nothing here imports onnxruntime, so it serves when that is broken.
"""

import importlib.util
import os
import platform
import sys
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from fedort.core.system import system

TRAINING_CPU, TRAINING_CUDA = "onnxruntime-training-cpu", "onnxruntime-training"
STOCK_CPU, STOCK_CUDA = "onnxruntime", "onnxruntime-gpu"
WHEELS = (TRAINING_CPU, TRAINING_CUDA, STOCK_CPU, STOCK_CUDA)
FIRST_FOR_CUDA_13 = (1, 27)
FOLDER_VARIABLE = "FEDORT_RUNTIME"

_CUDA_11 = ("nvidia-cudnn-cu11<9", *(f"nvidia-{name}-cu11" for name in ("cuda-runtime", "cufft", "curand")))
# What `fedort install` puts into the runtime folder: the wheel, and what it needs beside the GPU's driver.
RUNTIMES = {
    "cuda13": (f"{STOCK_CUDA}[cuda,cudnn]>=1.32",),
    "cuda12": (f"{STOCK_CUDA}[cuda,cudnn]==1.26.*",),
    "cuda-training": (f"{TRAINING_CUDA}==1.19.2", *_CUDA_11),
    "webgpu": (f"{STOCK_CPU}>=1.32", "onnxruntime-ep-webgpu>=0.5"),
}
_RUNTIME_OF = {STOCK_CUDA: "cuda", TRAINING_CUDA: "cuda-training", STOCK_CPU: "webgpu"}


def runtime_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or Path(sys.prefix, "fedort-runtime")).absolute()


def import_runtime(name: str) -> Any:
    """Import a package from the runtime folder, or else as usual. The folder's other packages stay hidden."""
    spec = None if name in sys.modules else PathFinder.find_spec(name, [str(runtime_folder())])
    if not (spec and spec.loader):
        return importlib.import_module(name)
    sys.modules[name] = package = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise
    return package


def installed(folder: Path | None = None) -> dict[str, str]:
    """The version of each onnxruntime wheel in the environment, or in a folder."""
    path = [str(folder)] if folder else sys.path
    return {name: dist.version for name in WHEELS for dist in metadata.distributions(name=name, path=path)}


def training_wheel_exists() -> bool:
    """Whether there is a training wheel for this Python and machine, as pyproject.toml's markers say."""
    return sys.version_info < (3, 13) and (platform.machine() == "x86_64" or sys.platform == "darwin")


def why_not(runtime: str) -> str | None:
    """Why this machine has no such runtime to install, if it has none."""
    is_intel = platform.machine() in ("x86_64", "AMD64")
    if runtime == "webgpu":
        return "WebGPU on macOS needs Apple silicon" if sys.platform == "darwin" and is_intel else None
    if sys.platform == "darwin":
        return "macOS has no CUDA for NVIDIA's GPUs"
    if runtime == "cuda-training" and not training_wheel_exists():
        return "the training wheel for CUDA exists only for Python 3.11 and 3.12 on x86-64 Linux"
    if not is_intel and (runtime == "cuda12" or sys.platform != "linux"):
        return (
            f"on {platform.machine()}, NVIDIA's GPUs have a wheel only for Linux with CUDA 13. "
            f"An older Jetson takes NVIDIA's own build of {STOCK_CUDA} for its JetPack"
        )
    return None


def install_command(runtime: str) -> str:
    return f"fedort install {runtime}"


def swap_to(wheel: str) -> str:
    """The command that leaves only this CPU wheel. All go first, since they have overwritten each other."""
    pip, present = f"{system.quote(sys.executable)} -m pip", " ".join(installed())
    requirement = f"{wheel}==1.19.2" if wheel == TRAINING_CPU else wheel
    return f"{pip} uninstall -y {present} && " * bool(present) + f"{pip} install {requirement}"


def mend() -> str:
    """The command for a clash or a broken install. It keeps the means to use a GPU."""
    for wheel in installed(runtime_folder()):
        return install_command(_RUNTIME_OF.get(wheel, "cpu"))
    for_cuda = [_RUNTIME_OF[wheel] for wheel in (STOCK_CUDA, TRAINING_CUDA) if wheel in installed()]
    again = [install_command(runtime) for runtime in for_cuda if not why_not(runtime)]
    return " && ".join([swap_to(TRAINING_CPU if training_wheel_exists() else STOCK_CPU), *again[:1]])


def how_to_get_cuda(has_training: bool) -> str:
    caveat = ", at the cost of the training engine" * has_training
    return why_not("cuda") or f"For an NVIDIA GPU{caveat}, run: {install_command('cuda')}"


def why_no_training() -> str:
    if not training_wheel_exists():
        return f"and there is none for Python {platform.python_version()} on {platform.machine()}"
    if installed(runtime_folder()):
        return f"which the one in {runtime_folder()} stands in for (to go back: {install_command('cpu')})"
    state = "has been overwritten by another" if installed().keys() & WHEELS[:2] else "is not installed"
    return f"which {state} (to get it: {swap_to(TRAINING_CPU)})"
