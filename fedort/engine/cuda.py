"""Whether CUDA can be used, and if not, why. ORT itself would fall back to the CPU with only a log line."""

from fedort.engine.runtime import ort


def obstacle(gpu: int) -> str | None:
    return f"onnxruntime {ort.__version__} is used on the CPU only"
