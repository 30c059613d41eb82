"""A pytest plugin: with CI=true, a skipped test fails, unless it lacks a GPU or the training engine."""

import os

import pytest

ALLOWED_REASONS = ("no GPU", "no training engine")


def _fail_if_not_allowed(report):
    if report.skipped and os.environ.get("CI") == "true":
        is_xfail = vars(report).pop("wasxfail", None) is not None  # which pytest reports as a skip too
        reason = "an expected failure" if is_xfail else report.longrepr[2]
        if not reason.removeprefix("Skipped: ").startswith(ALLOWED_REASONS):
            report.outcome = "failed"
            report.longrepr = f"{reason}\nIn CI, a skip's reason must begin with one of {ALLOWED_REASONS}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_not_allowed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_not_allowed((yield))
