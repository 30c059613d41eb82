"""A pytest plugin for what a machine may lack: the training engine, a GPU, or a second Python."""

import os
import traceback

import pytest

from fedort.engine import cuda
from fedort.engine.runtime import NEEDS_TRAINING, has_training

_REASON = f"it {NEEDS_TRAINING}, to prepare a model or to use that engine"


def _skip_if_for_lack_of_training(report, text, place):
    if report.failed and not has_training() and NEEDS_TRAINING in text:
        report.outcome, report.longrepr = "skipped", (*place, _REASON)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A test that runs into fedort's own refusal is skipped, so few need the mark `training`."""
    report = yield
    if not report.failed or not call.excinfo:
        return report
    commands = getattr(item, "funcargs", {}).get("cli")
    text = "".join(traceback.format_exception(call.excinfo.value)) + (commands.stderr if commands else "")
    return _skip_if_for_lack_of_training(report, text, (str(item.path), item.location[1]))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _skip_if_for_lack_of_training(report, report.longreprtext, (str(collector.path), 0))


def pytest_runtest_setup(item):
    if item.get_closest_marker("training") and not has_training():
        pytest.skip(_REASON)
    if item.get_closest_marker("gpu") and (obstacle := cuda.obstacle(0)):
        pytest.skip(f"no GPU: {obstacle}")


@pytest.fixture(params=["training", "portable"])
def engine(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def compute(request, engine):
    """Keyword arguments for each engine on each device. The GPU's tests are thus also run on the CPU."""
    return {"engine": engine, "device": request.param}


@pytest.fixture(scope="session")
def stock_python():
    """An interpreter with fedort and stock onnxruntime. Without one, this skips the test, except in CI."""
    if not (path := os.environ.get("STOCK_PYTHON")):
        missing = pytest.fail if os.environ.get("CI") and has_training() else pytest.skip
        missing("STOCK_PYTHON must name a Python 3.13 with fedort installed, as .ci/run arranges")
    return path
