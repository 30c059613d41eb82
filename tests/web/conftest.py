import shutil
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.support.commands import PATIENCE
from tests.support.web import PACKAGE, Node, Proxy, as_json


@pytest.fixture
def host(serve, monkeypatch):
    """Starts a server with a web port, whose heartbeats leave time for a busy machine."""
    for module in "lease_manager", "service":
        monkeypatch.setattr(f"fedort.server.{module}.HEARTBEAT_SECONDS", 0.5)
    return lambda overrides=None, **options: serve(overrides, **{"web": "127.0.0.1:0"} | options)


@pytest.fixture
def node(tmp_path):
    """`node(url, ada={...}, ...)` runs those devices, by default each on its file in clients/."""

    def described(url, name, options):
        device = {"server": url, "id": name, "calls": ["run"], "state": str(tmp_path / "states" / name)}
        device |= {"data": tmp_path / f"clients/{name}.npz"} | options
        device = {key: value for key, value in device.items() if value is not None}
        return device | {key: as_json(device[key]) for key in ("data", "test", "query") if key in device}

    with ExitStack() as stack:
        yield lambda url, **devices: stack.enter_context(
            closing(Node([described(url, name, options) for name, options in devices.items()]))
        )


@pytest.fixture(scope="session")
def library(build_once):
    """The built library, beside a page that uses it."""

    def build(folder):
        subprocess.run(["node", PACKAGE / "build.mjs", folder], check=True, timeout=PATIENCE)
        shutil.copy(PACKAGE / "test/client/tab.html", folder)

    return build_once("library", build)


@pytest.fixture
def proxy(library):
    with closing(Proxy(library)) as proxy:
        yield proxy
