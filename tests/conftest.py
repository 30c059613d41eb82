import os
import shutil
import signal
import sys
from contextlib import ExitStack, closing

import hypothesis
import pytest

import fedort
from fedort.core.files import lock
from fedort.core.processes import cores

pytest.register_assert_rewrite("tests.support")

from tests.support import federation  # noqa: E402
from tests.support.commands import Commands  # noqa: E402

pytest_plugins = ["tests.support.engines", "tests.support.skips", "tests.support.systems"]

collect_ignore = [] if sys.platform == "linux" else ["test_bench.py"]  # the harness needs Linux

hypothesis.settings.register_profile(
    "fedort", derandomize=True, database=None, deadline=None, suppress_health_check=["too_slow"]
)
hypothesis.settings.load_profile("fedort")

# A shell's background job ignores Ctrl-C, and the commands that we start would inherit that.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more worker than cores, since many tests spend their time waiting for a timeout or a heartbeat."""
    return cores() + 1


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A temporary folder that all of this session's xdist workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture(scope="session")
def build_once(shared_folder):
    """`build_once(name, build)` gives a folder that `build(folder)` has filled, once for all workers."""

    def get(name, build):
        folder, done = shared_folder / name, shared_folder / f"{name}.done"
        with lock(shared_folder / f"{name}.lock"):
            if not done.exists():
                shutil.rmtree(folder, ignore_errors=True)  # another worker's attempt may have failed
                folder.mkdir()
                build(folder)
                done.touch()
        return folder

    return get


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory, shared_folder):
    """Keeps cached bundles, and clients that have no --state-dir, out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state-home")))
        patch.setenv("XDG_CACHE_HOME", str(shared_folder / "cache-home"))
        yield


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return federation.write_model(tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="session")
def small_bundle(small_model):
    return fedort.prepare(small_model, small_model.with_name("bundle"))


@pytest.fixture
def experiment_file(small_bundle, tmp_path):
    """Three clients of unequal size and a test set, which the test may alter."""
    return federation.lay_out(tmp_path, small_bundle)


@pytest.fixture
def simulate(experiment_file, tmp_path):
    """Simulates `experiment_file` in this process."""

    def run(overrides=None, output="run", workers=1, **options):
        experiment = fedort.Experiment.load(experiment_file, overrides)
        return fedort.simulate(experiment, tmp_path / output, workers=workers, **options)

    return run


@pytest.fixture(scope="session")
def finished_run(small_bundle, tmp_path_factory):
    """Three rounds of the same experiment. Tests must not alter it."""
    folder = tmp_path_factory.mktemp("finished")
    return fedort.simulate(federation.lay_out(folder, small_bundle), folder / "run", workers=1)


@pytest.fixture(scope="session")
def demo_folder(build_once):
    """What `fedort demo` leaves behind. Tests must not alter it."""

    def run_demo(folder):
        with closing(Commands(folder)) as commands:
            commands("demo", "-o", folder / "demo").exits(0)

    return build_once("demo", run_demo) / "demo"


@pytest.fixture(scope="module")
def chromium():
    from tests.support.browser import open_browser  # PyTorch's environment has no Selenium

    with open_browser() as browser:
        yield browser


@pytest.fixture
def cli(tmp_path_factory):
    with closing(Commands(tmp_path_factory.mktemp("commands"))) as commands:
        yield commands


@pytest.fixture
def serve(experiment_file, tmp_path, monkeypatch):
    """Starts a server, by default for one round with one client."""
    for module in "lease_manager", "service":
        monkeypatch.setattr(f"fedort.server.{module}.HEARTBEAT_SECONDS", 0.1)  # shorter polls and farewells
    with ExitStack() as stack:

        def start(overrides=None, **options):
            experiment = fedort.Experiment.load(experiment_file, {"rounds": 1, "round.clients": 1})
            experiment = experiment.override(overrides or {})
            server = fedort.Server(experiment, tmp_path / "run", **{"listen": "127.0.0.1:0"} | options)
            return stack.enter_context(server)

        yield start
