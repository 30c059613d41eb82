"""A pytest plugin for what a machine may lack: the training engine, kernels, a GPU or a second Python."""

import os

import pytest

from fedort.engine import kernels
from fedort.engine.gpu.availability import obstacle
from fedort.engine.gpu.device import named_gpu
from fedort.engine.runtime import has_training

ENGINES = ("training", "portable") if has_training() else ("portable",)  # those that are installed
GPU = os.environ.get("TEST_GPU", "cuda")  # the device for the tests that are marked gpu
# Where one was asked for by name, every operator's gradient is also checked on it.
ON_THE_GPU = [{"engine": engine, "device": GPU} for engine in ENGINES] if "TEST_GPU" in os.environ else []


def each_way(folder):
    """Yields each engine. If the bundle has a native form, it then yields each again, without the kernels."""
    yield from ENGINES
    if any(folder.glob("native_*")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(kernels.SWITCH, "0")
            yield from ENGINES


def pytest_runtest_setup(item):
    if item.get_closest_marker("training") and not has_training():
        pytest.skip("no training engine: this is stock onnxruntime")
    if item.get_closest_marker("kernels") and not kernels.library():
        pytest.skip(f"no native kernels: {kernels.absence()}")
    if item.get_closest_marker("gpu") and (reason := obstacle(named_gpu(GPU))):
        (pytest.fail if ON_THE_GPU else pytest.skip)(f"no GPU: {reason}")


@pytest.fixture(params=[pytest.param("training", marks=pytest.mark.training), "portable"])
def engine(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.gpu)])
def compute(request, engine):
    """Keyword arguments for each engine on each device. The GPU's tests are thus also run on the CPU."""
    return {"engine": engine, "device": request.param}


@pytest.fixture(scope="session", autouse=True)
def prepared_cases(tmp_path_factory):
    """Names the folder in which `bundle_of` keeps bundles. The workers' own folders lie side by side."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PREPARED_CASES", str(shared / "prepared-cases"))
        yield


@pytest.fixture(scope="session")
def stock_python():
    """An interpreter with fedort and stock onnxruntime. Without one, this skips the test, except in CI."""
    if not (path := os.environ.get("STOCK_PYTHON")):
        missing = pytest.fail if os.environ.get("CI") else pytest.skip
        missing("STOCK_PYTHON must name a Python 3.13 with fedort installed, as .ci/run arranges")
    return path
