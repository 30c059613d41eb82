"""`fedort install`: gets the onnxruntime for a GPU. It must work where onnxruntime does not."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

import click

from fedort.cli.commands import fedort
from fedort.cli.terminal import say
from fedort.core.errors import FedortError, InputError
from fedort.core.files import PARTIAL, discard_folder, remove_folder
from fedort.core.system import system
from fedort.engine import nvidia, wheels

_MARK = "fedort-runtime.txt"  # by which a folder is known to be ours to replace


@fedort.command()
@click.argument("runtime", type=click.Choice(["cuda", *wheels.RUNTIMES, "cpu", "web"]))
def install(runtime: str) -> None:
    """Install the onnxruntime for a GPU, beside the CPU's, or the one for browsers.

    cuda picks cuda13 or cuda12 by the GPU and its driver. cpu removes what was installed. web builds the page
    now, which --web would otherwise do when it first starts.
    """
    if runtime == "web":
        from fedort.server.web.page import build_page

        say(f"the page is in {build_page()}")
        return
    folder = wheels.runtime_folder()
    if folder.exists() and any(folder.iterdir()) and not (folder / _MARK).exists():
        raise InputError(f"{folder} holds other files; let {wheels.FOLDER_VARIABLE} name a new folder")
    if runtime == "cpu":
        _set_aside(folder)
        say("fedort uses the onnxruntime that it was installed with")
        return
    runtime = _cuda_for_this_machine() if runtime == "cuda" else runtime
    if reason := wheels.why_not(runtime):
        raise InputError(f"{runtime}: {reason}")
    remove_folder(partial := folder.with_name(folder.name + PARTIAL))
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(
            f"{folder}: {error.strerror}; let {wheels.FOLDER_VARIABLE} name a folder that you can write to"
        ) from None
    try:
        if subprocess.run([*_installer(), "--target", partial, *wheels.RUNTIMES[runtime]]).returncode:
            raise FedortError(f"{runtime} could not be installed, and nothing has changed")
        (partial / _MARK).write_text(f"{runtime}\n", encoding="utf-8")
        _set_aside(folder)
        partial.rename(folder)
    finally:
        remove_folder(partial)
    say(f"installed {runtime} in {folder}", "fedort doctor tries it")


def _set_aside(folder: Path) -> None:
    """Remove it whole or not at all, though Windows may keep a library that is in use."""
    discard_folder(old := folder.with_name(f"{folder.name}.old"))
    if folder.exists():
        system.rename(folder, old)
        discard_folder(old)


def _cuda_for_this_machine() -> str:
    try:
        return "cuda13" if all(card.runs_cuda_13 for card in nvidia.cards()) else "cuda12"
    except OSError:  # as when an image is built for another machine
        return "cuda13"


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):  # whose environments have no pip
        return [uv, "pip", "install", "--python", sys.executable]
    raise InputError("this Python has no pip; get it with: python -m ensurepip")
