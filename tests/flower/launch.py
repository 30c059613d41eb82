"""Runs a Flower app on a SuperLink of its own: launch.py APP RUN_CONFIG (supernodes | simulation) NODES

Start it through `isolated`, which leaves it loopback alone and every port free.
"""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.commands import PATIENCE, eventually

PORT = 8000


def is_listening():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", PORT))


def main(app, run_config, runtime, count):
    Path(os.environ["FLWR_HOME"], "config.toml").write_text(
        f'[superlink]\ndefault = "own"\n[superlink.own]\naddress = "127.0.0.1:{PORT}"\ninsecure = true\n'
    )
    link = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", str(PORT)]
    run = ["flwr", "run", app, "--stream", "--run-config", run_config]
    if runtime == "simulation":
        link.append("--simulation")
        run += [
            "--federation-config",
            f"num-supernodes={count} init-args-num-cpus=1 client-resources-num-cpus=1",
        ]
    started = [subprocess.Popen(link)]
    try:
        eventually(is_listening, "the SuperLink")
        for number in range(int(count)) if runtime == "supernodes" else ():
            node = ["flower-supernode", "--insecure", "--superlink", f"127.0.0.1:{PORT}"]
            config = f"partition-id={number} num-partitions={count}"
            started.append(
                subprocess.Popen([*node, "--port", str(PORT + 1 + number), "--node-config", config])
            )
        subprocess.run(run, check=True, timeout=3 * PATIENCE)
    finally:
        for process in reversed(started):
            process.terminate()
            process.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
