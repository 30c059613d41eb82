"""The example app under `flwr run`, in Flower's two runtimes."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import fedort
from tests.support import federation
from tests.support.bundles import initializers
from tests.support.commands import PATIENCE, eventually, has_ended
from tests.support.isolation import isolated

ROOT = Path(__file__).parents[2]
APP = ROOT / "examples" / "flower_app"

pytestmark = pytest.mark.slow


@pytest.fixture
def flwr_run(cli, flower_home, tmp_path):
    def ours():
        """Flower detaches some of its processes, so they are known by the home that only this test gave."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FLWR_HOME") == str(flower_home) and not has_ended(process):
                    found.append(process)
        return found

    def run(config, runtime):
        environment = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": scratch,
        }
        app = shutil.copytree(APP, tmp_path / "app")
        arguments = isolated(Path(__file__).with_name("launch.py"), app, config, runtime, 2)
        command = cli.python(*arguments, environment=environment, cwd=tmp_path)
        assert command.process.wait(3 * PATIENCE) == 0, command.stderr
        eventually(lambda: not ours(), "Flower's processes to end")
        return command.stdout

    with tempfile.TemporaryDirectory() as scratch:  # short, since Ray keeps sockets there
        yield run
        for process in ours():
            process.kill()


@pytest.mark.parametrize("runtime", ["supernodes", "simulation"])
def test_stock_fedavg_reaches_the_weights_of_a_simulation(flwr_run, experiment_file, tmp_path, runtime):
    (tmp_path / "clients" / "cyd.npz").unlink()
    text = experiment_file.read_text().replace("batch_size = 8", "batch_size = 64")
    experiment_file.write_text(text.replace("rounds = 3", "rounds = 2"))
    log = flwr_run(f"experiment='{experiment_file}' output='flower.onnx'", runtime)
    assert log.count("Received 2 results and 0 failures") == 4, log

    trained = initializers(tmp_path / "flower.onnx")
    simulated = fedort.simulate(experiment_file, tmp_path / "run", workers=1)
    federation.assert_same_weights(trained, simulated.weights(), 1e-5)
    expected, _ = federation.numpy_fedavg(federation.client_data(), [["ada", "bob"]] * 2)[-1]
    federation.assert_same_weights(trained, expected, 1e-5)
