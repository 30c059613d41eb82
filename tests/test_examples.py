"""Every command, Python block and TOML block in the README and docs/ is run, or is listed in NOT_RUN.

A page's commands run in order, in a copy of the demo's folder, and then its Python blocks run as one script.
SETUPS supplies what a page leaves to its reader, such as data files, and checks what the examples made.
"""

import re
import shutil
import tomllib

import numpy as np
import pytest

import fedort
from tests.support.isolation import isolated
from tests.support.manual import EXAMPLES, ROOT, Shell

# By page, and by a piece of the example's text.
NOT_RUN = {
    ("README.md", "make demo"): "installs packages; .ci/check-wheel installs fedort and runs the demo",
    ("README.md", "make test"): "is these tests",
    ("README.md", "py -m venv"): "needs Windows; .ci/test-windows installs fedort and runs the demo",
    ("README.md", "pip install"): "downloads packages",
    ("README.md", "demo --web"): "waits for a browser; tests/web/test_page.py joins it with one",
    ("benchmarks.md", "make bench"): "downloads PyTorch and data; test_bench.py checks its arguments",
    ("benchmarks.md", "pfllib.py"): "downloads Fashion-MNIST, and takes hours",
    ("benchmarks.md", "flamby.py"): "needs data that is not in the project",
    ("browsers.md", "pip install"): "downloads packages",
    ("browsers.md", "demo --web"): "waits for a browser; tests/web/test_page.py joins it with one",
    ("browsers.md", "--web-certificate"): "needs a public certificate; tests/web/test_port.py serves its own",
    ("browsers.md", "#invitation="): "needs that server; tests/web/test_port.py joins by a link",
    (
        "gpus.md",
        "fedort ",
    ): "downloads CUDA and needs a GPU; make test-webgpu installs and trains with webgpu",
    (
        "language-models.md",
        "fedort ",
    ): "downloads a model; tests/pytorch/test_import.py does it with tiny ones",
    ("benchmarks.md", "language_model.py"): "downloads a model, and needs PyTorch",
    ("models.md", "torch.onnx.export"): "needs PyTorch and Keras",
    ("notebooks.md", "import torch"): "needs PyTorch; make test-torch runs the whole page",
    ("operating.md", "fedort "): "needs a server in mid-run; tests/server has each command's test",
    ("three-hospitals.md", "fedort "): "tests/data/test_walk_through.py runs the page, and checks its output",
    ("three-hospitals.md", "python "): "likewise",
    ("transfer-learning.md", "pip install"): "downloads packages",
    ("transfer-learning.md", "examples/pretrained"): "downloads models, and takes minutes",
}
NOT_CODE = {"text", "csv", "mermaid", "haproxy"}  # tests/server/test_networks.py runs the last
# The experiments in simulations/ download Fashion-MNIST and take up to hours. One round on noise stands in.
SHORT_FORM = " --set rounds=1 --set data.train={0} --set data.test={0} --workers 1"

TABLE_EXPERIMENT = """\
rounds = 2
model = { name = "mlp", input_shape = [2], classes = 2 }
[data]
train = "patients.csv"
clients = 1
features = ["age", "weight"]
target = "diagnosis"
classes = ["benign", "malignant"]
"""


def is_listed(example, page, text):
    return example.page == page and text in example.text


RUN = [example for example in EXAMPLES if not any(is_listed(example, *key) for key in NOT_RUN)]
PAGES_WITH_CODE = sorted({example.page for example in RUN if example.language in ("sh", "python")})


class Setup:
    """What a page needs. By default, that is the demo's folder, with its experiment cut to two rounds."""

    before = after = ""  # Python to run around the page's blocks

    def __init__(self, folder, shell):
        self.folder, self.shell = folder, shell

    def lay_out(self):
        pass

    def command(self, line):
        if line.startswith("--"):  # only options are shown
            line = f"fedort sweep experiment.toml -o options-{len(list(self.folder.iterdir()))} {line}"
        if " simulations/" in line:
            x = np.random.default_rng(0).random((6000, 1, 28, 28), np.float32)
            np.savez(stand_in := self.folder / "noise.npz", x=x, y=np.arange(6000) % 10)
            line = re.sub(r"--seeds \S+", "--seeds 0", line) + SHORT_FORM.format(stand_in)
        return line

    def python(self, script):
        """The interpreter's arguments."""
        return "-c", script

    def check(self):
        pass


class GettingStarted(Setup):
    def lay_out(self):
        files = {"model.onnx": "digits.onnx", "train.npz": "clients/east.npz"}
        for name, source in (files | {f"{n}.npz": f"clients/{n}.npz" for n in ("north", "south")}).items():
            shutil.copy(self.folder / source, self.folder / name)
        experiment = next(e for e in EXAMPLES if (e.page, e.language) == ("getting-started.md", "toml"))
        (self.folder / "experiment.toml").write_text(experiment.text)

    def check(self):
        assert fedort.Predictor(self.folder / "trained.onnx").input_names == ["x"]
        assert len(fedort.Run(self.folder / "runs" / "deployed").metrics) == 20


def assert_it_learned(run):
    first, second = fedort.Run(run).metrics
    assert second["test_loss"] < first["test_loss"]


class Algorithms(Setup):
    def check(self):
        assert_it_learned(self.folder / "runs" / "distil")


class WriteAnAlgorithm(Setup):
    def lay_out(self):
        first = next(e for e in EXAMPLES if (e.page, e.language) == ("write-an-algorithm.md", "python"))
        (self.folder / "fedcm.py").write_text(first.text)

    def check(self):
        assert "fedcm" in (self.folder / "report.html").read_text()
        assert_it_learned(self.folder / "runs" / "fedcm")


class Tables(Setup):
    def lay_out(self):
        rows = [f"{at},{at % 7},{'ab'[at % 2]},{('benign', 'malignant')[at >= 30]}" for at in range(60)]
        for name in "patients.csv", "new_patients.csv", "local.csv":
            (self.folder / name).write_text("\n".join(["age,weight,hospital,diagnosis", *rows]))
        (self.folder / "experiment.toml").write_text(TABLE_EXPERIMENT)
        shutil.rmtree(self.folder / "run")


class Data(Tables):
    before, after = "import fedort", "assert scores.shape == (60, 2)"

    def lay_out(self):
        super().lay_out()
        run = fedort.simulate(self.folder / "experiment.toml", self.folder / "run", workers=1)
        run.export(self.folder / "trained.onnx")

    def command(self, line):
        shutil.rmtree(self.folder / "sites", ignore_errors=True)  # the commands are alternatives
        return line


class Deploying(Tables):
    def lay_out(self):
        super().lay_out()
        (self.folder / "north.pem").symlink_to("credentials/devices/north.pem")

    def check(self):
        assert len(fedort.Run(self.folder / "run").metrics) == 2


class Embedding(Setup):
    """Each of the two clients completes a run: first the page's server's, and then `second`."""

    before = """
import types, fedort, numpy
experiment = fedort.Experiment.load("experiment.toml", {"round.clients": 1})
second = fedort.Server(experiment, "second", listen="127.0.0.1:0")
second.start()
battery = types.SimpleNamespace(is_charging=lambda: True)
read_recent_examples, inputs = lambda: "clients/north.npz", numpy.load("test.npz")["x"]
"""
    after = "assert scores.shape == (360, 10) and len(second.wait().metrics) == 2"

    def python(self, script):
        for address in repr(self.shell.address), "second.address":
            script = script.replace('"127.0.0.1:8080"', address, 1)
        return "-c", script


class Evaluation(Setup):
    after = """
import fedort
own = [f"mine.py:{name}" for name in ("brier", "specificity", "median_risk")]
assert fedort.evaluate("run", "test.npz", metrics=own).keys() >= {"brier", "specificity", "median_risk"}
"""

    def lay_out(self):
        shutil.copytree(self.folder / "run", self.folder / "runs" / "first")
        (self.folder / "mine.py").write_text(next(e.text for e in EXAMPLES if "def brier" in e.text))


class Flower(Setup):
    after = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.flower.nodes import Nodes, context, flower_runtime
with flower_runtime():
    server(Nodes([client] * 4), context())
assert isinstance(momentum(), fedort.strategies.Strategy)
"""

    def python(self, script):
        # The page says that a site's experiment has no data.train.
        lines = (self.folder / "experiment.toml").read_text().splitlines()
        (self.folder / "site.toml").write_text(
            "\n".join(line for line in lines if not line.startswith("train"))
        )
        script = re.sub(r"client = (\S+)\(EXPERIMENT, data=", r'site = \1("site.toml", data=', script)
        return isolated("-c", script.replace("/srv/study", str(self.folder)))

    def check(self):
        assert fedort.Predictor(self.folder / "trained.onnx").input_names == ["x"]


class Models(Setup):
    after = """
import fedort
fedort.prepare("experiment.toml", "pulled", loss=["cross-entropy", {"kind": "pull.onnx", "weight": 0.01}])
fedort.prepare("experiment.toml", "focused", loss="losses.py:focal")
"""

    def lay_out(self):
        (self.folder / "losses.py").write_text(next(e.text for e in EXAMPLES if "def focal" in e.text))


class Python(Setup):
    after = "assert scores.shape == (360, 10)"


class Strategies(Setup):
    after = """
import fedort
experiment = fedort.Experiment.load("experiment.toml", {"round.clients": 2})
assert fedort.simulate(experiment, "chosen", strategy=strategy, workers=1).metrics[1]["clients"] == 2
"""


class Simulation(Setup):
    after = """
import fedort
table = {"rounds": 1, "model": {"name": "mlp", "input_shape": [64]}, "data": {"clients": 10**6}}
experiment = fedort.Experiment.from_dict(table | {"round": {"clients": 3}})
assert fedort.simulate(experiment, "million", data=examples, workers=1).metrics[0]["clients"] == 3
"""


SETUPS = {
    "algorithms.md": Algorithms,
    "data.md": Data,
    "deploying.md": Deploying,
    "embedding.md": Embedding,
    "evaluation.md": Evaluation,
    "flower.md": Flower,
    "getting-started.md": GettingStarted,
    "models.md": Models,
    "python.md": Python,
    "simulation.md": Simulation,
    "strategies.md": Strategies,
    "write-an-algorithm.md": WriteAnAlgorithm,
}


def test_no_example_is_left_out_silently():
    assert [key for key in NOT_RUN if not any(is_listed(example, *key) for example in EXAMPLES)] == []
    assert [example for example in RUN if example.language not in {"sh", "python", "toml", *NOT_CODE}] == []
    assert set(SETUPS) <= set(PAGES_WITH_CODE)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES_WITH_CODE)
@pytest.mark.posix("symbolic links")
def test_the_page_runs(page, demo_folder, tmp_path, cli):
    folder = shutil.copytree(demo_folder, tmp_path / "demo")
    (folder / "simulations").symlink_to(ROOT / "simulations")
    experiment = folder / "experiment.toml"
    experiment.write_text(re.sub(r"(?m)^rounds = \d+", "rounds = 2", experiment.read_text()))
    shell = Shell(cli, folder)
    setup = SETUPS.get(page, Setup)(folder, shell)
    setup.lay_out()

    for example in RUN:
        if (example.page, example.language) == (page, "sh"):
            shell.run(setup.command(example.text))
    if blocks := [example.text for example in RUN if (example.page, example.language) == (page, "python")]:
        cli.python(*setup.python("\n".join([setup.before, *blocks, setup.after])), cwd=folder).exits(0)
    shell.wait()
    setup.check()


@pytest.mark.parametrize("example", [e for e in RUN if e.language == "toml"], ids=lambda e: e.page)
def test_the_toml_is_part_of_a_valid_experiment(example):
    rest = {"rounds": 1, "model": {"name": "mlp"}, "data": {"train": "train.npz", "clients": 1000}}
    table = tomllib.loads(example.text)
    assert table.keys() <= fedort.Experiment.from_dict(rest | table).to_dict().keys()
