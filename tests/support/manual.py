"""Reads the examples in the README and docs/, and runs a page's commands as a reader would."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
_ALIASES = {"py": "python", "bash": "sh", "shell": "sh"}
_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Example:
    """One shell command, or one whole block in any other language."""

    page: str
    language: str
    text: str


def _read(page):
    for language, block in _FENCE.findall(PAGES[page].read_text()):
        language, block = _ALIASES.get(language, language), textwrap.dedent(block)
        if language == "sh":
            lines = block.replace("\\\n", "").splitlines()
            yield from (Example(page, language, line) for line in lines if shlex.split(line, comments=True))
        else:
            yield Example(page, language, block)


EXAMPLES = [example for page in PAGES for example in _read(page)]


class Shell:
    """Runs `fedort` and `python` commands in a folder. Servers and clients run in the background.

    Whatever address a command names, its server takes a free port on loopback, and its client dials that.
    """

    def __init__(self, cli, folder):
        self._cli, self._folder = cli, folder
        self._background = []
        self.address = None

    def run(self, line):
        program, *words = shlex.split(line, comments=True)
        assert program in ("fedort", "python"), f"cannot run {line!r}: list it in NOT_RUN, with the reason"
        start = self._cli if program == "fedort" else self._cli.python
        if words[0] == "server":
            self.wait()
            words[words.index("--listen") + 1] = "127.0.0.1:0"
            self._background.append(start(*words, cwd=self._folder))
            self.address = self._background[-1].says(r"listening on (\S+) ")[1]
        elif words[0] == "client":
            assert self.address, f"no server was started for {line!r}"
            words[words.index("--server") + 1] = self.address
            self._background.append(start(*words, cwd=self._folder))
        else:
            self.wait()
            start(*words, cwd=self._folder).exits(0)

    def wait(self):
        """Wait for the clients to succeed, and then the server, which would hang if one had failed."""
        while self._background:
            self._background.pop().exits(0)
