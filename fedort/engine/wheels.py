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
WHERE_TRAINING_RUNS = "Python 3.11 or 3.12, on x86-64 Linux or macOS"

_REQUIREMENTS = {
    TRAINING_CPU: f"{TRAINING_CPU}==1.19.2",
    TRAINING_CUDA: f"{TRAINING_CUDA}==1.19.2",
    STOCK_CPU: STOCK_CPU,
    STOCK_CUDA: f"'{STOCK_CUDA}[cuda,cudnn]'",
}


def installed() -> dict[str, str]:
    """Versions by name."""
    return {name: dist.version for name in WHEELS for dist in metadata.distributions(name=name)}


def training_wheel_exists() -> bool:
    """For this Python and machine. The markers in pyproject.toml say the same."""
    return sys.version_info < (3, 13) and (platform.machine() == "x86_64" or sys.platform == "darwin")


def swap_to(wheel: str) -> str:
    """The command that leaves only this wheel. All go first, since they have overwritten each other."""
    pip, present = f"{shlex.quote(sys.executable)} -m pip", " ".join(installed())
    return f"{pip} uninstall -y {present} && " * bool(present) + f"{pip} install {_REQUIREMENTS[wheel]}"


def mend() -> str:
    """The command for a clash or a broken install. It keeps CUDA, which nobody installs by accident."""
    default = TRAINING_CPU if training_wheel_exists() else STOCK_CPU
    return swap_to(next((wheel for wheel in (STOCK_CUDA, TRAINING_CUDA) if wheel in installed()), default))


def why_no_training() -> str:
    if not training_wheel_exists():
        return f"and there is none for Python {platform.python_version()} on {platform.machine()}"
    state = "has been overwritten by another" if installed().keys() & WHEELS[:2] else "is not installed"
    return f"which {state} (to get it: {swap_to(TRAINING_CPU)})"
