"""Submits the app of flower_echo.py to a SuperLink, with `flwr run`. Usage: flower_submit.py ADDRESS"""

import os
import subprocess
import sys
from pathlib import Path

from benchmarks.speed.contenders.listening import await_listener

PROJECT = """
[project]
name = "echo"
version = "1.0.0"

[tool.flwr.app]
publisher = "bench"
components = { serverapp = "echo:server", clientapp = "echo:client" }
"""
MODULE = """
from benchmarks.speed.contenders import flower_echo

server = flower_echo.server
client = flower_echo.client
"""

if __name__ == "__main__":
    address, app, home = sys.argv[1], Path("app"), Path(os.environ["FLWR_HOME"])
    app.mkdir()
    (app / "pyproject.toml").write_text(PROJECT)
    (app / "echo.py").write_text(MODULE)
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f'[superlink.bench]\naddress = "{address}"\ninsecure = true\n')
    await_listener(address)
    subprocess.call([Path(sys.executable).with_name("flwr"), "run", app, "bench", "--stream"])
    sys.exit("the run has ended")  # after its last round, the harness no longer listens
