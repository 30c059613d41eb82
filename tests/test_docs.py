"""The manual's links work, it leaves out no key or option, and the programs in client/ and server/ run."""

import plistlib
import re
import shutil
from xml.etree import ElementTree

import pytest

import fedort
from fedort.cli.commands import fedort as commands
from fedort.config import settings
from fedort.config.settings.base import Choice, Section
from tests.support.manual import EXAMPLES, PAGES, ROOT

MANUAL = "\n".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))


@pytest.mark.slow
def test_the_privacy_page_s_tables_and_tensorboard(demo_folder, tmp_path, cli):
    experiment = shutil.copytree(demo_folder, tmp_path / "demo") / "experiment.toml"
    tables = next(
        example for example in EXAMPLES if (example.page, example.language) == ("privacy.md", "toml")
    )
    experiment.write_text(experiment.read_text() + tables.text)
    options = "--set", "rounds=2", "--tensorboard"
    cli("simulate", experiment, "-o", tmp_path / "simulated", *options, tmp_path / "one").exits(0)
    server = cli(
        "server",
        experiment,
        "-o",
        tmp_path / "deployed",
        "--listen",
        "127.0.0.1:0",
        *options,
        tmp_path / "two",
    )
    for command in (
        *cli.clients(server.says(r"listening on (\S+) ")[1], experiment.with_name("clients")),
        server,
    ):
        command.exits(0)
    for run, log in ("simulated", "one"), ("deployed", "two"):
        assert 7.99 < fedort.Run(tmp_path / run).metrics[-1]["epsilon"] <= 8
        assert b"epsilon" in next((tmp_path / log).rglob("events.*")).read_bytes()


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for page in *PAGES.values(), ROOT / "client/README.md", ROOT / "server/README.md":
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_example_server_and_device(demo_folder, tmp_path, cli):
    server = cli.python(ROOT / "server" / "serve.py", tmp_path / "run", "127.0.0.1:0")
    address = server.says(r"listening on (\S+) ")[1]
    files = [demo_folder / "clients" / f"{name}.npz" for name in ("north", "south")]
    plain = cli.python(ROOT / "client" / "device.py", address, files[0])
    background = cli.python(ROOT / "client" / "background.py", address, files[1], tmp_path / "state")
    for command in server, plain, background:
        command.exits(0)
    assert float(background.stdout.split()[-1]) > 0.8
    assert (
        fedort.Trainer(fedort.prepare(tmp_path / "run" / "model.onnx", tmp_path / "bundle")).evaluate(
            files[0]
        )["accuracy"]
        > 0.8
    )


def test_the_service_units_commands(demo_folder, tmp_path, cli):
    def command_of(side):
        unit = (ROOT / side / f"fedort-{side}.service").read_text()
        return (
            re.search(r"ExecStart=\S+ (.*)", unit)[1]
            .replace("0.0.0.0:8443", "127.0.0.1:0")
            .replace("8080", "0")
        )

    cli("enroll", "device", "-o", tmp_path / "office").exits(0)
    for source in (
        tmp_path / "office/server.pem",
        tmp_path / "office/devices/device.pem",
        ROOT / "server/experiment.toml",
    ):
        shutil.copy(source, tmp_path)
    shutil.copy(demo_folder / "clients" / "north.npz", tmp_path / "data.npz")
    server = cli(*command_of("server").split(), "--set", "round.clients=1", cwd=tmp_path)
    address = server.says(r"listening on (\S+) ")[1]
    cli(*command_of("client").replace("fed.example.org:8443", address).split(), cwd=tmp_path).exits(0)
    server.exits(0)
    assert (tmp_path / "newest.onnx").read_bytes() == fedort.Run(tmp_path / "run").export(
        tmp_path / "last.onnx"
    ).read_bytes()


def test_windows_and_macos_services_run_the_unit_s_command():
    unit = re.search(r"ExecStart=\S+ (.*)", (ROOT / "client/fedort-client.service").read_text())[1]
    assert ElementTree.parse(ROOT / "client/fedort-client.xml").findtext("arguments") == unit
    job = plistlib.loads((ROOT / "client/org.fedort.client.plist").read_bytes())
    assert job["ProgramArguments"][1:] == unit.split()


EXPERIMENTS = sorted(
    path
    for folder in ("simulations", "examples")
    for path in (ROOT / folder).rglob("*.toml")
    if path.name != "pyproject.toml"
)


@pytest.mark.parametrize("path", EXPERIMENTS, ids=lambda path: path.name)
def test_the_experiment_files_are_valid(path):
    assert fedort.Experiment.load(path).data.train


def test_every_key_and_option_is_documented():
    tables = [*Section.__subclasses__(), *Choice.__subclasses__(), settings.DataSettings]
    missing = [
        key for table in tables for key in table.__struct_fields__ if not re.search(rf"`\[?{key}\b", MANUAL)
    ]
    for name, command in commands.commands.items():
        flags = [option.opts[0] for option in command.params if option.opts[0].startswith("-")]
        missing += [word for word in (f"fedort {name}", *flags) if word not in MANUAL]
    assert missing == []
