"""Text from elsewhere stays text, on any terminal."""

import json
import logging
import shutil
import unicodedata

import onnx
import pytest

import fedort
from fedort.core.text import escaped
from tests.support.commands import as_options

HOSTILE = "a\x1b[2J\r\nforged\x9b\u202e"
SHOWN = r"a\x1b[2J\r\nforged\x9b\u202e"


def test_every_control_is_escaped_and_every_script_is_kept():
    for character in map(chr, range(0x10000)):
        directs = unicodedata.bidirectional(character) in (
            "LRE",
            "RLE",
            "LRO",
            "RLO",
            "PDF",
            "LRI",
            "RLI",
            "FSI",
            "PDI",
        )
        if directs or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp"):
            assert escaped(character).isascii() and escaped(character).isprintable()
    ordinary = "ε 北京 שלום می\u200cخواهم 1\u00a0000 C:\\data"
    assert escaped(ordinary) == ordinary and escaped(HOSTILE) == escaped(SHOWN) == SHOWN


def test_errors_and_logs_are_escaped_in_a_program_too(caplog, tmp_path):
    with pytest.raises(fedort.InputError) as caught:
        fedort.Run(tmp_path / HOSTILE)
    assert SHOWN in str(caught.value)
    for name in "fedort.participant", "another.library":
        logging.getLogger(name).warning("%s is 100%%", HOSTILE)
    assert caplog.messages == [f"{SHOWN} is 100%", f"{HOSTILE} is 100%"]


@pytest.mark.posix("control characters in a file's name")
def test_results_errors_and_usage_errors(cli, finished_run, tmp_path):
    shutil.copytree(finished_run.folder, tmp_path / HOSTILE)
    (tmp_path / "table.csv").write_text(f'x,site,y\n1,north,"{HOSTILE}"\n2,south,b\n', newline="")
    exported = cli("export", HOSTILE, "-o", f"{HOSTILE}.onnx", cwd=tmp_path)
    missing, extra = cli("inspect", f"{HOSTILE}/absent", cwd=tmp_path), cli("doctor", HOSTILE)
    split = cli("partition", "table.csv", "-o", "sites", "--column", "site", "--target", "y", cwd=tmp_path)
    assert exported.exits(0).stdout == f"{SHOWN}.onnx\n"
    assert missing.fails().stderr == f"fedort: error: {SHOWN}/absent: No such file or directory\n"
    assert SHOWN in extra.exits(2).stderr
    assert len(split.exits(0).stdout.splitlines()) == 3 and r"a\x1b[2J" in split.stdout


def test_inspect_shows_a_models_names_in_any_encoding(cli, small_model, tmp_path):
    model, name = onnx.load(small_model), f"ε{HOSTILE}"
    next(tensor for tensor in model.graph.initializer if tensor.name == "b2").name = name
    for node in model.graph.node:
        node.input[:] = [name if source == "b2" else source for source in node.input]
    onnx.save(model, tmp_path / "model.onnx")
    bundle = fedort.prepare(tmp_path / "model.onnx", tmp_path / "bundle")
    plain, narrow = (cli("inspect", bundle, environment={"PYTHONIOENCODING": e}) for e in ("utf-8", "ascii"))
    facts = cli("inspect", bundle, "--json")
    assert f"ε{SHOWN}" in plain.exits(0).stdout and rf"\u03b5{SHOWN}" in narrow.exits(0).stdout
    assert name in [tensor["name"] for tensor in json.loads(facts.exits(0).stdout)["tensors"]]


def test_a_warning_is_one_escaped_line(cli, experiment_file, tmp_path):
    (tmp_path / "noisy.py").write_text(f"import warnings\ndef warn(round): warnings.warn({HOSTILE!a})")
    command = cli.simulate(experiment_file, tmp_path / "run", {"rounds": 1, "callbacks": "noisy.py:warn"})
    assert f"noisy.py, line 2: UserWarning: {SHOWN}\n" in command.exits(0).stderr


@pytest.mark.posix("control characters in a file's name")
def test_a_check_of_a_site_has_one_line_for_each_thing(serve, tmp_path):
    data = (tmp_path / "clients/ada.npz").rename(tmp_path / f"{HOSTILE}.npz")
    assert f"{SHOWN}.npz: " in fedort.Client(serve().address, data, id="ada").check().splitlines()[0]


def at_most(files):
    import resource

    return lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))


@pytest.mark.posix("a limit on open files")
def test_running_out_of_files_names_the_limit(cli, experiment_file, tmp_path):
    command = cli.simulate(experiment_file, tmp_path / "run", workers=3, preexec_fn=at_most(10))
    command.fails("Too many open files", "only 10 files", "ulimit -n", status=1)


@pytest.mark.posix("a limit on open files")
def test_a_server_warns_of_a_limit_that_its_cohort_would_pass(cli, experiment_file, tmp_path):
    options = "--listen", "127.0.0.1:0", *as_options({"round.clients": 100})
    server = cli("server", experiment_file, "-o", tmp_path / "run", *options, preexec_fn=at_most(64))
    server.says("warning: 100 clients may need 232 open files, .* only 64 files .* ulimit -n")
