"""In CI, only a missing GPU or training engine may skip a test."""

from pathlib import Path
from xml.etree import ElementTree

import pytest

TESTS = """
import pytest

def test_gpu(): pytest.skip("no GPU: there is no driver")
def test_engine(): pytest.skip("no training engine")
def test_call(): pytest.skip("no browser")
def test_import(): pytest.importorskip("a_missing_module")

@pytest.mark.skipif(True, reason="later")
def test_mark(): pass

@pytest.mark.xfail(reason="no GPU")
def test_xfail(): assert False
"""
MODULE = "import pytest; pytest.skip('later', allow_module_level=True)"
OTHERS = {"test_call", "test_import", "test_mark", "test_xfail", "test_module"}


@pytest.mark.parametrize(("ci", "failing"), [("true", OTHERS), ("", set())], ids=["in CI", "elsewhere"])
def test_other_skips_fail_only_in_ci(cli, tmp_path, pytestconfig, ci, failing):
    assert pytestconfig.pluginmanager.has_plugin("tests.support.skips")
    (tmp_path / "test_functions.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text(MODULE)
    options = "-p", "tests.support.skips", "--continue-on-collection-errors", "--junitxml", "results.xml"
    root = Path(__file__).parents[1]
    environment = {"CI": ci, "PYTHONPATH": str(root), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    cli.python("-m", "pytest", *options, cwd=tmp_path, environment=environment).exits(1 if failing else 0)

    cases = ElementTree.parse(tmp_path / "results.xml").iter("testcase")
    outcomes = {case.get("name"): case[0].tag for case in cases}
    assert outcomes.keys() == OTHERS | {"test_gpu", "test_engine"}
    assert {name for name, outcome in outcomes.items() if outcome != "skipped"} == failing
