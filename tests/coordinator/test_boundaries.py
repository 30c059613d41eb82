"""The limits that keep the coordinator and secure aggregation in their own packages."""

import ast
import re
from pathlib import Path

import fedort
from tests.coordinator.test_coordinator import coordinator_for

PACKAGE = Path(fedort.__file__).parent
MEMBERS = {"handle", "state", "checkpoint", "deadline", "open_seats", "shortfall"}


def nodes(*patterns):
    for path in sorted({path for pattern in patterns for path in PACKAGE.glob(pattern)}):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            yield path.relative_to(PACKAGE).as_posix(), node


def test_the_coordinator_has_six_public_members():
    assert {name for name in dir(coordinator_for(1)) if not name.startswith("_")} == MEMBERS


def test_drivers_use_those_and_no_others():
    used = {
        node.attr
        for path, node in nodes("**/*.py")
        if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith("coordinator")
    }
    assert used == MEMBERS


def test_secure_aggregation_is_named_only_by_the_settings_the_wire_and_the_adapters():
    words = re.compile(r"secure_aggregation|mask(ing|er)|fixed_?point|phase|prompt|pinned|resting", re.I)
    packages = (
        "coordinator run rounds server client simulation strategies privacy codecs aggregation sweeping"
    )
    naming = {
        path
        for path, node in nodes("participant.py", *(f"{name}/**/*.py" for name in packages.split()))
        for field in ("id", "attr", "name", "arg", "module")
        if words.search(getattr(node, field, None) or "")
    }
    # Task.masking, in the messages, is part of the wire.
    assert naming == {"server/secure.py", "client/secure.py", "simulation/secure.py", "rounds/messages.py"}


def test_the_walk_through_names_functions_that_exist():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
    rows = re.findall(r"^\| \d+ \| `(\S+\.py)`: ([^|]+)", page, re.M)
    assert rows
    for path, names in rows:
        defined = {
            node.name
            for _, node in nodes(path)
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        }
        assert set(re.findall(r"\w+", names)) <= defined, path
