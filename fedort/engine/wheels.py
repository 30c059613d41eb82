"""The wheels that install as `onnxruntime`, of which an environment may hold only one.

Nothing here imports onnxruntime, so it serves when that is broken.
"""

import platform
import shlex
import sys
from importlib import metadata

TRAINING_CPU, TRAINING_CUDA = "onnxruntime-training-cpu", "onnxruntime-training"
STOCK_CPU, STOCK_CUDA = "onnxruntime", "onnxruntime-gpu"
WHEELS = (TRAINING_CPU, TRAINING_CUDA, STOCK_CPU, STOCK_CUDA)

_REQUIREMENTS = {
    TRAINING_CPU: f"{TRAINING_CPU}==1.19.2",
    TRAINING_CUDA: f"{TRAINING_CUDA}==1.19.2",
    STOCK_CPU: STOCK_CPU,
    STOCK_CUDA: f"'{STOCK_CUDA}[cuda,cudnn]'",
}


def installed() -> dict[str, str]:
    """The version of each onnxruntime wheel that is installed."""
    return {name: dist.version for name in WHEELS for dist in metadata.distributions(name=name)}


def training_wheel_exists() -> bool:
    """Whether there is a training wheel for this Python and machine, as pyproject.toml's markers say."""
    return sys.version_info < (3, 13) and (platform.machine() == "x86_64" or sys.platform == "darwin")


def cuda_wheel_exists() -> bool:
    """Whether pip has a CUDA wheel for this machine. A Jetson's comes from NVIDIA instead."""
    return platform.machine() in ("x86_64", "AMD64") and sys.platform != "darwin"


def swap_to(wheel: str) -> str:
    """The command that leaves only this wheel. All go first, since they have overwritten each other."""
    pip, present = f"{shlex.quote(sys.executable)} -m pip", " ".join(installed())
    return f"{pip} uninstall -y {present} && " * bool(present) + f"{pip} install {_REQUIREMENTS[wheel]}"


def mend() -> str:
    """The command for a clash or a broken install. It keeps CUDA, if pip can install that again."""
    default = TRAINING_CPU if training_wheel_exists() else STOCK_CPU
    with_cuda = (STOCK_CUDA, TRAINING_CUDA) if cuda_wheel_exists() else ()
    return swap_to(next((wheel for wheel in with_cuda if wheel in installed()), default))


def how_to_get_cuda(has_training: bool) -> str:
    """Advice on getting CUDA. It never removes the present wheel where there is no other to install."""
    if cuda_wheel_exists():
        caveat = ", at the cost of the training engine" * has_training
        return f"For an NVIDIA GPU{caveat}, run: {swap_to(STOCK_CUDA)}"
    if sys.platform == "darwin":
        return "macOS has no CUDA for NVIDIA's GPUs"
    return f"On {platform.machine()}, CUDA takes NVIDIA's own build of {STOCK_CUDA}, such as a JetPack's"


def why_no_training() -> str:
    if not training_wheel_exists():
        return f"and there is none for Python {platform.python_version()} on {platform.machine()}"
    state = "has been overwritten by another" if installed().keys() & WHEELS[:2] else "is not installed"
    return f"which {state} (to get it: {swap_to(TRAINING_CPU)})"
