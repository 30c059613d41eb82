import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "three-hospitals.md").read_text()


@pytest.mark.slow
def test_three_hospitals_come_close_to_pooling_their_data(tmp_path, cli):
    folder = shutil.copytree(ROOT / "examples" / "breast_cancer", tmp_path / "work")
    make, (serve,), (check,), join, compare = (
        block.splitlines() for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    )

    def start(line, address="127.0.0.1:0"):
        program, *words = shlex.split(line.replace("127.0.0.1:8080", address))
        return (cli if program == "fedort" else cli.python)(*words, cwd=folder)

    start(*make).exits(0)
    server = start(serve)
    address = server.says(r"listening on (\S+) ")[1]
    shown = re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)[0].splitlines()
    assert set(shown) - {"  ..."} <= set(start(check, address).exits(0).stdout.splitlines())
    for command in [server, *[start(line, address) for line in join]]:
        command.exits(0)
    scores = [start(line).exits(0).stdout for line in compare][-1]
    federated, pooled = map(int, re.findall(r"(\d+) of 114", scores))
    assert federated >= pooled - 2 and federated >= 107
    assert re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1] in (folder / "experiment.toml").read_text()
