"""What a report says, read from the file without a browser."""

import csv
import html
import json
import math
import os
import re
from pathlib import PureWindowsPath

import numpy as np
import pytest

import fedort
from fedort.reporting.trials import below_common_folder
from fedort.store.run import LABELS
from tests.support.federation import client_data, snapshot


class Page:
    def __init__(self, path):
        self.source = path.read_text()
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', self.source)[1])
        self.groups = {group["name"]: group for group in self.data["groups"]}
        self.charts = [chart["key"] for chart in self.data["charts"]]

    def table(self, id):
        rows = re.search(rf'<table id="{id}">(.*?)</table>', self.source, re.DOTALL)[1].split("<tr")[1:]
        head, *body = (
            [html.unescape(re.sub("<.*?>", "", cell)) for cell in re.findall(r"<t[hd].*?</t[hd]>", row)]
            for row in rows
        )
        return {cells[0]: dict(zip(head[1:], cells[1:], strict=True)) for cells in body}

    def curve(self, name, key, part="mean"):
        group = self.groups[name]
        pairs = zip(group["axes"]["round"], group[part][self.charts.index(key)], strict=True)
        return {number: value for number, value in pairs if value is not None}


@pytest.fixture
def report(tmp_path):
    return lambda *sources: Page(fedort.report(sources, tmp_path / "out" / "report.html"))


def accuracies(*values):
    return [{"test_accuracy": value, "test_loss": 1 - value} for value in values]


def test_a_real_run(finished_run, tmp_path):
    page = Page(fedort.report(finished_run, tmp_path / "report.html"))
    assert page.charts[:3] == ["test_accuracy", "test_loss", "train_loss"]
    expected = {line["round"]: line["test_loss"] for line in finished_run.metrics}
    assert page.curve("run", "test_loss") == pytest.approx(expected, rel=1e-3)
    assert [axis["key"] for axis in page.data["axes"]] == ["round", "seconds", "bytes"]
    [labels] = page.data["labels"]
    counts = {client: np.bincount(y).tolist() for client, (_, y) in client_data().items()}
    assert dict(zip(labels["clients"], labels["counts"], strict=True)) == counts


def test_many_classes_share_rows(write_run, report):
    run = write_run("run", accuracies(0.5))
    (run / LABELS).write_text(json.dumps({"ada": list(range(100))}))
    [labels] = report(run).data["labels"]
    assert (labels["classes"][-1], labels["counts"]) == ("98–99", [list(range(1, 200, 4))])


def test_seeds_are_grouped_under_the_settings_that_differ(write_run, report, tmp_path):
    write_run("runs/a", accuracies(0.5, 0.6), {"local.lr": 10, "seed": 0})
    write_run("runs/b", accuracies(0.9, 0.8), {"local.lr": 10, "seed": 1})
    write_run("runs/c", accuracies(0.1, 0.2), {"local.lr": 2, "local.momentum": 0.9})
    page = report(tmp_path / "runs", tmp_path / "runs" / "a")
    assert list(page.groups) == ["lr=2", "lr=10"]
    assert page.curve("lr=10", "test_accuracy") == {1: 0.7, 2: 0.7}
    assert page.curve("lr=10", "test_accuracy", "deviation") == {1: 0.2828, 2: 0.1414}
    assert page.groups["lr=10"]["axes"] == {"round": [1, 2], "seconds": [0.5, 1], "bytes": [4000, 8000]}
    assert page.table("figures")["lr=10"] == {
        "seeds": "2",
        "test accuracy": "70.00 ± 14.14 %",
        "best test accuracy": "75.00 ± 21.21 %",
        "test loss": "0.3000 ± 0.1414",
        "rounds": "2",
        "wall time": "1.00 s",
        "bytes": "8.00 kB",
    }
    assert page.table("differences") == {
        "lr=2": {"local.lr": "2", "local.momentum": "0.9"},
        "lr=10": {"local.lr": "10", "local.momentum": "0"},
    }


def test_a_repeated_seed_is_not_a_second_sample(write_run, report):
    runs = [write_run(f"{name}/run", accuracies(0.5)) for name in ("monday", "tuesday")]
    assert list(report(*runs).groups) == ["monday/run", "tuesday/run"]


def test_runs_that_did_not_finish(write_run, report, tmp_path):
    three = {"rounds": 3}
    write_run("s/a/seed-0", accuracies(0.5, 0.6, 0.7), {"seed": 0})
    write_run("s/a/seed-1", [{"test_loss": 1e30}], three | {"seed": 1}, diverged="it overflowed")
    write_run("s/a/seed-2", [accuracies(0.3)[0] | {"seconds": 90}], three | {"seed": 2})
    write_run("s/b/seed-0", [], three | {"local.lr": 9}, diverged="at once")
    write_run("s/c/seed-0", [accuracies(0.4)[0] | {"stopped": "no gain"}], three | {"local.lr": 5})
    page = report(tmp_path / "s")
    rows = {name: (row["seeds"], row["test accuracy"]) for name, row in page.table("figures").items()}
    assert rows == {
        "lr=0.1": ("3 1 diverged, 1 unfinished", "70.00 %"),
        "lr=5": ("1 1 stopped early", "40.00 %"),
        "lr=9": ("1 1 diverged", "–"),
    }
    assert page.curve("lr=0.1", "test_loss") == {1: 0.6, 2: 0.4, 3: 0.3}
    assert page.groups["lr=0.1"]["axes"]["seconds"] == [45.25, 45.75, 46.25]
    assert page.groups["lr=0.1"]["seeds"] == [2, 1, 1]
    assert [row["reason"] for row in page.table("runs").values()] == [
        "",
        "it overflowed",
        "",
        "no gain",
        "at once",
    ]
    assert report(tmp_path / "s" / "b").charts == []


def test_a_private_regression_on_a_virtual_clock(write_run, report):
    lines = [
        {
            "train_loss": None,
            "test_loss": loss,
            "epsilon": at / 2,
            "simulated_time": 3600 * at,
            "note": "text",
        }
        for at, loss in enumerate([-1.0, -3.0, -2.0], start=1)
    ]
    page = report(write_run("run", lines))
    assert page.charts == ["test_loss", "epsilon"]
    assert page.groups["run"]["axes"]["simulated_time"] == [3600, 7200, 10800]
    row = page.table("figures")["run"]
    assert list(row)[1:4] == ["test loss", "best test loss", "ε"]
    assert (row["test loss"], row["best test loss"], row["simulated time"]) == ("-2.000", "-3.000", "3.00 h")


def test_a_long_run_stays_small_and_keeps_its_spike(write_run, report):
    lines = [{"train_loss": 1 + math.sin(at) / 3} for at in range(1, 20_001)]
    lines[12_344]["train_loss"] = 50
    for at in range(996, 20_000, 997):
        lines[at]["test_accuracy"] = at / 20_000
    page = report(write_run("run", lines))
    assert len(page.source) - len(report(write_run("short", lines[:1])).source) < 40_000
    assert list(page.curve("run", "test_accuracy")) == list(range(997, 20_000, 997))
    losses = page.curve("run", "train_loss")
    assert (min(losses), max(losses), losses[12_345]) == (1, 20_000, 50)
    assert losses == pytest.approx({number: lines[number - 1]["train_loss"] for number in losses}, rel=1e-3)


@pytest.mark.linux("a file name that is not Unicode")
def test_a_folder_whose_name_is_not_utf_8(write_run, report):
    assert list(report(write_run(os.fsdecode(b"caf\xe9"), accuracies(0.5))).table("figures")) == [
        "caf\\udce9"
    ]


@pytest.mark.parametrize(
    ("source", "output", "events", "cause"),
    [
        ("nowhere", "r.html", None, "nowhere: No such file"),
        ("run/bundle", "r.html", None, "neither a run nor a folder of runs"),
        ("run", "run/metrics.jsonl", None, "ends in .html"),
        ("run", "r.html", "run/run.json", "this is a file"),
    ],
)
def test_bad_input_writes_nothing(write_run, tmp_path, source, output, events, cause):
    write_run("run", accuracies(0.5))
    before = snapshot(tmp_path)
    with pytest.raises(fedort.InputError, match=cause):
        fedort.report(tmp_path / source, tmp_path / output, tensorboard=events and tmp_path / events)
    assert snapshot(tmp_path) == before


def test_one_chart_as_a_file(write_run, tmp_path):
    lines = [{"test_auc": 0.123456789, "initial_test_auc": 0.5}, {"test_auc": 0.75}]
    runs = [write_run("=1+1 $x^$", lines), write_run("_b", lines, {"local.lr": 2})]
    with fedort.report(runs, tmp_path / "auc.csv", chart="auc").open(newline="") as file:
        rows = [(row["series"], row["round"], row["mean"]) for row in csv.DictReader(file)]
    assert rows[:3] == [
        ("'=1+1 $x^$", "0", "0.5"),
        ("'=1+1 $x^$", "1", "0.123456789"),
        ("'=1+1 $x^$", "2", "0.75"),
    ]
    drawing = fedort.report(runs, tmp_path / "auc.svg", against="bytes").read_text()
    assert all(text in drawing for text in ("=1+1 $x^$", "_b", "Test ROC AUC", "Bytes (MB)"))
    with pytest.raises(fedort.InputError, match="no chart of test_acu; did you mean test_auc"):
        fedort.report(runs, tmp_path / "auc.png", chart="test_acu")


def test_a_simulation_that_diverged_says_so_and_has_no_score(simulate, tmp_path):
    with pytest.raises(fedort.DivergedError):
        simulate({"local.lr": 1e4, "rounds": 50})
    page = fedort.report(tmp_path / "run", tmp_path / "report.html").read_text()
    assert "Diverged: run: training diverged in round" in page and "1 diverged" in page
    assert '<th scope="col">test loss' not in page


def test_paths_on_two_drives_keep_their_drives():
    paths = [PureWindowsPath(text) for text in (r"C:\runs\a\first", r"C:\runs\second", r"D:\runs\third")]
    assert below_common_folder(paths[:2]) == ["a/first", "second"]
    assert below_common_folder(paths[1:]) == ["C:/runs/second", "D:/runs/third"]
