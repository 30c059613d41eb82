import re
import shlex
import shutil
from pathlib import Path

import pytest

import fedort

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "three-hospitals.md").read_text()


@pytest.mark.slow
def test_three_hospitals_come_close_to_pooling_their_data(tmp_path, cli):
    folder = shutil.copytree(ROOT / "examples" / "breast_cancer", tmp_path / "work")
    (make,), (simulate,), (serve,), (check,), join, use = (
        block.splitlines() for block in re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)
    )
    sites, baselines, shown = (
        block.splitlines() for block in re.findall(r"```text\n(.*?)```", PAGE, re.DOTALL)
    )

    def start(line, address="127.0.0.1:0"):
        program, *words = shlex.split(line.replace("127.0.0.1:8080", address))
        return (cli if program == "fedort" else cli.python)(*words, cwd=folder)

    def shape(lines):
        return [re.sub(r"\d\.\d+", "#", line).split() for line in lines]

    start(make).exits(0)
    done = start(simulate).exits(0)
    assert shape(done.stderr.splitlines()[-len(sites) :]) == shape(sites)
    assert shape(done.stdout.splitlines()[:-1]) == shape(baselines)
    server = start(serve)
    address = server.says(r"listening on (\S+) ")[1]
    assert set(shown) - {"  ..."} <= set(start(check, address).exits(0).stdout.splitlines())
    for command in [server, *[start(line, address) for line in join]]:
        command.exits(0)
    figures = dict(
        line.split() for line in [start(line).exits(0).stdout for line in use][-1].splitlines()[:3]
    )
    simulated = fedort.Run(folder / "simulated")
    assert float(figures["accuracy"]) == pytest.approx(simulated.metrics[-1]["test_accuracy"], abs=1e-4)
    assert float(figures["accuracy"]) > max(0.93, simulated.baselines["pooled"]["test_accuracy"] - 0.02)
    assert re.search(r"```toml\n(.*?)```", PAGE, re.DOTALL)[1] == (folder / "experiment.toml").read_text()
