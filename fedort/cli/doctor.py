"""`fedort doctor`: what this installation can train with. It must work where onnxruntime does not."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from fedort.cli.commands import fedort
from fedort.cli.terminal import say
from fedort.core.errors import FedortError
from fedort.core.files import scratch_folder
from fedort.engine import wheels

if TYPE_CHECKING:
    from fedort.core.arrays import Array

Finding = tuple[str, str, str]  # a verdict, what it is about, and the particulars

_OK, _ABSENT, _BROKEN = "ok", "absent", "broken"
_LIBRARIES = ("fedort", "onnx", "numpy", "grpcio")
_TOLERANCE = 0.02  # of the largest change. A GPU may multiply with only ten bits of precision


@fedort.command()
def doctor() -> None:
    """Check the installation, and train one step on each usable device."""
    versions = ", ".join(f"{d.name} {d.version}" for n in _LIBRARIES for d in metadata.distributions(name=n))
    say(f"Python {platform.python_version()} on {sys.platform} {platform.machine()}, with {versions}", "")
    broken = []
    for verdict, subject, particulars in _examine():
        say(f"{verdict:8}{subject:21}{particulars}")
        broken += [subject] * (verdict == _BROKEN)
    if broken:
        raise FedortError(f"something is broken: {', '.join(broken)}")


def _examine() -> Iterator[Finding]:
    folder = wheels.runtime_folder()
    installed = (beside := wheels.installed(folder)) or wheels.installed()
    names = ", ".join(f"{name} {version}" for name, version in installed.items())
    if len(installed) > 1:
        yield _BROKEN, "wheels", f"{names} overwrite each other's files. Run: {wheels.mend()}"
    elif installed:
        yield _OK, "wheel", f"{names} in {folder}" if beside else names
    try:
        from fedort.config.settings import ModelSettings
        from fedort.engine import kernels, runtime
        from fedort.preparation.prepare import build_bundle
    except FedortError as error:
        yield _BROKEN, "onnxruntime", str(error)
        return
    providers = (name.removesuffix("ExecutionProvider") for name in runtime.ort.get_available_providers())
    yield _OK, "onnxruntime", f"{runtime.ort.__version__}, with the providers {', '.join(providers)}"

    engines = ["training", "portable"] if runtime.has_training() else ["portable"]
    if "training" not in engines:
        yield (
            _ABSENT,
            "training engine",
            f"it needs the training wheel, {wheels.why_no_training()}",
        )
    library = kernels.library()
    yield (_OK, "native kernels", library.name) if library else (_ABSENT, "native kernels", kernels.absence())
    yield from (gpus := list(_gpus()))
    usable = ["cpu", *(device for verdict, device, _ in gpus if verdict == _OK)]
    for other in [device for device in usable if device.startswith("webgpu")][1:]:
        usable.remove(other)  # a process has only one such adapter, so the others get their trial alone
    with scratch_folder() as scratch:
        try:
            bundle = build_bundle(
                ModelSettings(name="cnn", input_shape=(1, 8, 8)), 0, Path(scratch, "bundle")
            )
        except FedortError as error:
            yield _BROKEN, "prepare", f"{error}. To reinstall, run: {wheels.mend()}"
        else:
            yield from _steps(bundle.folder, engines, usable)


def _gpus() -> Iterator[Finding]:
    """Each adapter, with the result of its trial."""
    from fedort.engine.gpu.adapter import Absent
    from fedort.engine.gpu.availability import obstacle
    from fedort.engine.gpu.device import APIS, Gpu

    for api in APIS.values():
        try:
            gpus = [Gpu(api, number) for number in range(len(api.adapters()))]
        except Absent as absent:
            yield _ABSENT, api.name, str(absent)
            continue
        for gpu in gpus:
            if reason := obstacle(gpu):
                yield _ABSENT if gpu.adapter.is_software and gpu.adapter.unfit else _BROKEN, str(gpu), reason
            else:
                yield _OK, str(gpu), gpu.adapter.name + ", in software" * gpu.adapter.is_software


def _steps(bundle: Path, engines: list[str], devices: list[str]) -> Iterator[Finding]:
    """Each step must lower the loss, and change the weights as the first did."""
    first = None
    for device in devices:
        for engine in engines:
            subject = f"{engine} on {device}"
            try:
                before, after, change = _step(bundle, engine, device)
            except Exception as error:  # ORT's errors share no narrower base
                yield _BROKEN, subject, f"{' '.join(str(error).split())}. To reinstall, run: {wheels.mend()}"
                continue
            first = change if first is None else first
            result = f"one step took the loss from {before:.4f} to {after:.4f}"
            if after < before and abs(change - first).max() <= _TOLERANCE * abs(first).max():
                yield _OK, subject, result
            else:
                yield _BROKEN, subject, f"{result}, which is wrong. Train with another engine or device"


def _step(bundle: Path, engine: str, device: str) -> "tuple[float, float, Array]":
    """The loss before and after one step on some digits, and the change in the weights."""
    from fedort.demo.digits import load_digits
    from fedort.engine.trainer import Trainer

    images, labels = load_digits()
    batch = images[:64], labels[:64]
    trainer = Trainer(bundle, lr=0.1, momentum=0.9, engine=engine, device=device, fused=True)
    start, before = trainer.get_vector(), trainer.step(batch)
    return before, trainer.evaluate(batch)["loss"], trainer.get_vector() - start
