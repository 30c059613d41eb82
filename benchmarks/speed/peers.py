"""Installs the peers in a separate virtual environment, since their dependencies conflict with ours."""

import subprocess
import sys
from pathlib import Path

REQUIREMENTS = Path(__file__).with_name("requirements.txt")


def install(venv: Path) -> None:
    """Create the environment, unless it already has these requirements."""
    stamp, wanted = venv / REQUIREMENTS.name, REQUIREMENTS.read_text()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"installing the peers in {venv}", file=sys.stderr)
    pip = [venv / "bin" / "python", "-m", "pip", "install", "--quiet", "--requirement", REQUIREMENTS]
    if subprocess.call([sys.executable, "-m", "venv", venv]) or subprocess.call(pip):
        raise SystemExit(f"cannot install the peers in {venv}; --only fedort bare needs none of them")
    stamp.write_text(wanted)
