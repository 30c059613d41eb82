"""Installs the peers in a separate virtual environment, since their dependencies conflict with ours."""

import subprocess
import sys
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
CONSTRAINTS = Path(__file__).parents[2] / "constraints.txt"
STOCK = "stock"  # the folder, within the environment, that holds stock onnxruntime alone


def install(venv: Path) -> None:
    """Create the environment, unless it already has these requirements."""
    stamp, wanted = venv / REQUIREMENTS.name, REQUIREMENTS.read_text()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing the peers in {venv}", file=sys.stderr)
    pip = [venv / "bin" / "python", "-m", "pip", "install", "--quiet"]
    stock = ["--upgrade", "--no-deps", "--target", venv / STOCK, "--constraint", CONSTRAINTS, "onnxruntime"]
    commands = [sys.executable, "-m", "venv", venv], [*pip, "--requirement", REQUIREMENTS], [*pip, *stock]
    if any(map(subprocess.call, commands)):
        raise SystemExit(f"cannot install the peers in {venv}; --only fedort bare needs none of them")
    stamp.write_text(wanted)
