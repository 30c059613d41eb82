"""Devices of the TypeScript client, under Node and in tabs, and a proxy between them and the server."""

import http.client
import json
import subprocess
import sys
import threading
from collections import Counter
from contextlib import closing, suppress
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from tests.support.commands import PATIENCE, eventually

PACKAGE = Path(__file__).parents[2] / "client/web"


def as_json(data):
    """A CSV file's path, or the arrays of a mapping or an .npz file, in the form that the drivers read."""
    if isinstance(data, Path):
        if data.suffix == ".csv":
            return str(data)
        data = dict(np.load(data))
    return {name: {"values": a.astype(float).ravel().tolist(), "shape": a.shape} for name, a in data.items()}


@cache
def _node():
    """The program itself. The one on PATH may be a wrapper, whose child would outlive a kill."""
    return subprocess.check_output(["node", "-p", "process.execPath"], text=True, timeout=PATIENCE).strip()


class Node:
    """One process that runs some devices. client/web/test/client/driver.ts says what describes each."""

    def __init__(self, devices):
        self.process = subprocess.Popen(
            [_node(), PACKAGE / "test/client/driver.ts"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        with self.process.stdin as described:
            described.write(json.dumps(devices).encode())
        self.process.stdin = None

    def outcomes(self):
        output, _ = self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0
        return json.loads(output)

    def complete(self):
        """The outcomes, all of which must be a complete run."""
        outcomes = self.outcomes()
        assert [o.get("error") or o["run"] for o in outcomes] == [True] * len(outcomes)
        return outcomes

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


class Proxy(ThreadingHTTPServer):
    """Serves a folder, and passes the calls under /fedort/ on to the web port at `target`.

    `alter(method, request, answer)` sees each call. `answer()` makes it, and gives the response's body. What
    `alter` returns is sent in that body's place, and anything shorter breaks the connection off.
    `breaks` says for a file's name how many more of its downloads are broken off.
    """

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Handler, directory=folder))
        self.origin = f"http://127.0.0.1:{self.server_port}"
        self.url, self.target, self.calls = f"{self.origin}/fedort/", None, Counter()
        self.breaks = Counter()
        self.alter = lambda method, request, answer: answer()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # as when a tab is closed
            super().handle_error(request, address)


class _Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, destination):
        content, name = source.read(), self.path.rpartition("/")[2]
        self.server.breaks[name] -= 1
        destination.write(content if self.server.breaks[name] < 0 else content[: len(content) // 2])

    def do_POST(self):
        request, responses = self.rfile.read(int(self.headers["content-length"])), []
        headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}

        def answer():
            with closing(http.client.HTTPConnection(urlsplit(self.server.target).netloc)) as link:
                link.request("POST", self.path.removeprefix("/fedort"), request, headers)
                responses.append((response := link.getresponse(), response.read()))
            return responses[0][1]

        self.server.calls[method := self.path.rpartition("/")[2]] += 1
        try:
            body = self.server.alter(method, request, answer)
        except (OSError, http.client.HTTPException):
            self.send_error(502)
            return
        for response, whole in responses:
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.send_header("content-length", str(len(whole)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Tab:
    """A browser's tab on client/web/test/client/tab.html."""

    def __init__(self, browser, origin):
        self._driver = browser.driver
        self._driver.switch_to.new_window("tab")
        self._handle, self.is_open = self._driver.current_window_handle, True
        self._driver.get(f"{origin}/tab.html")

    def run(self, script, *arguments):
        self._driver.switch_to.window(self._handle)
        return self._driver.execute_script(script, *arguments)

    def join(self, server, data, answers=None, **options):
        """With `answers`, the data comes from a function that answers so often, until `release`."""
        self.run("join(...arguments)", server, options, as_json(data), answers)
        return self

    def until(self, expression):
        """The first true value of an expression, while the client has not failed."""

        def value():
            found, error = self.run(f"return [{expression}, seen.outcome?.error]")
            assert found or not error, error
            return found

        return eventually(value, expression)

    def outcome(self):
        return self.until("seen.outcome")

    def set_lifecycle(self, state):
        """Freeze the tab with its Workers, as a phone does, or make it active again."""
        self._driver.execute_cdp_cmd("Page.setWebLifecycleState", {"state": state})

    def reload(self):
        self._driver.switch_to.window(self._handle)
        self._driver.refresh()
        return self

    def close(self):
        if self.is_open:
            self._driver.switch_to.window(self._handle)
            self._driver.close()
            self._driver.switch_to.window(self._driver.window_handles[0])
        self.is_open = False
