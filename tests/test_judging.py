"""From sites' tables to a judged model: simulated, deployed, under secure aggregation, and afterwards."""

import itertools
import json
import logging
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics as sk

import fedort
from fedort.secure_aggregation.masker import Masker
from fedort.store.run import read_checkpoint, read_header
from tests.support.commands import PATIENCE
from tests.support.federation import assert_same_weights, untimed

SITES = {"east": 80, "north": 60, "south": 100, "west": 40}
COLUMNS = ["age", "sex", "dose", "num"]
OWN_METRICS = """
import numpy as np

def brier(probabilities, targets):
    return (probabilities[:, 1] - targets) ** 2

def specificity(confusion):
    return confusion[0, 0] / confusion[0].sum()

def infinite(probabilities, targets):
    return probabilities[:, 1] + np.inf

def median_score(probabilities, targets):
    return np.median(probabilities[:, 1])
"""


def patients(count, seed):
    random = np.random.default_rng(seed)
    age, dose = random.normal(50 + seed % 7, 10, count).round(), 1e9 + random.normal(size=count).round(2)
    is_ill = age / 5 + dose - 1e9 + random.normal(size=count) > 12.5
    table = pd.DataFrame({"age": age, "sex": random.choice(["F", "M"], count), "dose": dose})
    return table.assign(
        num=is_ill * random.integers(1, 4, count), age=np.where(np.arange(count) == 3, None, age)
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Four sites' files without a header, each with a test file, and a central one."""
    for name in "sites", "tests":
        (tmp_path / name).mkdir()
    files = {f"sites/{s}.data": n for s, n in SITES.items()} | {
        f"tests/{s}.data": 30 + n // 10 for s, n in SITES.items()
    }
    for name, count in (files | {"test.data": 200}).items():
        patients(count, count).to_csv(tmp_path / name, header=False, index=False, na_rep="?")
    (tmp_path / "own.py").write_text(OWN_METRICS)
    monkeypatch.chdir(tmp_path)
    for module in "lease_manager", "service":
        monkeypatch.setattr(f"fedort.server.{module}.HEARTBEAT_SECONDS", 0.1)
    return tmp_path


def experiment(**overrides):
    data = {
        "train": "sites",
        "clients": 4,
        "columns": COLUMNS,
        "relabel": {"2": 1, "3": 1},
        "missing": "mean",
    }
    keys = {"rounds": 2, "model": {"name": "linear"}, "data": data, "local": {"lr": 0.5}}
    return fedort.Experiment.from_dict(keys).override(
        {key.replace("__", "."): x for key, x in overrides.items()}
    )


def deploy(settings, has_tests=False, **options):
    with ExitStack() as stack:
        server = stack.enter_context(fedort.Server(settings, "served", listen="127.0.0.1:0", status=None))
        for site in SITES:
            test = path if (path := Path(f"tests/{site}.data")).exists() and has_tests else None
            stack.enter_context(fedort.Client(server.address, f"sites/{site}.data", test=test, **options))
        return server.wait(PATIENCE)


def assert_same_run(served, simulated):
    assert_same_weights(served.weights(), simulated.weights(), 1e-6)
    for ours, theirs in zip(untimed(served.metrics), untimed(simulated.metrics), strict=True):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"bytes_up"}:  # a secure sum ends as soon as it has enough shares
            np.testing.assert_allclose(ours[key], theirs[key], atol=1e-5, err_msg=key)


def truth_and_chances(run, path, **options):
    truth = pd.read_csv(path, names=COLUMNS)["num"] > 0
    return truth.to_numpy(), softmax(fedort.Predictor(run, **options)(path).astype(float), axis=1)[:, 1]


def test_sites_test_files_unseen_clients_and_the_user_s_own_metrics(folder):
    own = [f"own.py:{name}" for name in ("infinite", "brier", "specificity", "median_score")]
    evaluation = {
        "metrics": ["auc", "confusion", *own],
        "unseen_clients": "west",
        "initial": True,
        "clients": "all",
    }
    settings = experiment(
        data__test="test.data", data__site_test="tests", evaluation=evaluation, round__clients=3
    )
    run = fedort.simulate(settings, "simulated", workers=1, baselines=True)
    assert_same_run(deploy(settings, has_tests=True), run)

    first, last = run.metrics
    assert read_checkpoint(run.folder, 2).cohort == ("east", "north", "south")
    parts = {site: truth_and_chances(run, f"tests/{site}.data") for site in ("east", "north", "south")}
    sources = {
        "test": truth_and_chances(run, "test.data"),
        "unseen": truth_and_chances(run, "sites/west.data"),
    }
    for source, (truth, p) in (
        sources | {"holdout": map(np.concatenate, zip(*parts.values(), strict=True))}
    ).items():
        assert last[f"{source}_auc"] == pytest.approx(
            sk.roc_auc_score(truth, p), abs=last.get(f"{source}_auc_bound", 0) + 1e-9
        )
        assert last[f"{source}_confusion"] == sk.confusion_matrix(truth, p > 0.5).tolist()
        assert last[f"{source}_brier"] == pytest.approx(sk.brier_score_loss(truth, p), rel=1e-5)
        assert last[f"{source}_specificity"] == pytest.approx(sk.recall_score(truth, p > 0.5, pos_label=0))
    assert (
        last["test_median_score"] == pytest.approx(np.median(sources["test"][1]))
        and not {"holdout_median_score", "holdout_infinite"} & last.keys()
    )
    for site, (truth, p) in parts.items():
        assert last[f"holdout_accuracy/{site}"] == pytest.approx(sk.accuracy_score(truth, p > 0.5))
    assert first["initial_test_auc"] == pytest.approx(
        sk.roc_auc_score(*truth_and_chances(run, "test.data", round=0))
    )
    assert first["initial_holdout_loss"] > last["holdout_loss"] and "initial_test_auc" not in last

    assert list(run.baselines) == ["pooled", "alone/east", "alone/north", "alone/south"]
    assert all(scores["test_auc"] > 0.8 for scores in run.baselines.values())
    assert "own_accuracy" in run.baselines["alone/east"]


def test_secure_aggregation_standardizes_and_scores_without_showing_a_site(folder, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    reveal, turns = Masker.reveal, itertools.count()
    # The first sites to unmask check in again while the sum still waits for the others.
    monkeypatch.setattr(Masker, "reveal", lambda *given: time.sleep(next(turns) % 4 / 10) or reveal(*given))
    settings = experiment(data__holdout=0.3, evaluation__metrics=["auc"], privacy__secure_aggregation=True)
    served, simulated = deploy(settings, secure_only=True), fedort.simulate(settings, "simulated", workers=1)
    assert_same_run(served, simulated)
    assert served.metrics[-1]["holdout_auc"] > 0.8
    assert not any("/" in key or key.endswith("_min") for key in served.metrics[-1])
    assert "west: round 2, on its own 12 examples: " in caplog.text
    doses = pd.concat(patients(count, count) for count in SITES.values())["dose"] - 1e9
    assert read_header(served.folder).schema.std[-1] == pytest.approx(doses.std(ddof=0), rel=1e-6)
    assert {name: fixed.clients for name, fixed in read_header(served.folder).fixed_surveys.items()} == {
        "evaluate holdout": tuple(SITES)
    }


def test_a_secure_score_is_repeated_only_by_the_same_clients(folder, caplog, monkeypatch):
    settings = experiment(rounds=1, data__holdout=0.3, privacy__secure_aggregation=True)
    with monkeypatch.context() as patch:
        patch.setattr("fedort.store.journal.append_line", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            deploy(settings)
    monkeypatch.setattr("fedort.server.roster.EXPIRY_SECONDS", 3)
    monkeypatch.delitem(SITES, "west")
    assert "holdout_loss" not in deploy(settings).metrics[0]
    assert "their secure sum needs west again" in caplog.text


def test_a_quantity_is_predicted_in_its_own_units_at_each_site_s_scale(folder):
    for at, site in enumerate(SITES):
        size = np.random.default_rng(at).normal(size=50)
        pd.DataFrame({"size": 100 * at + size * (1 + at), "price": 250_000 + 40_000 * size}).to_csv(
            f"sites/{site}.data", index=False
        )
    settings = experiment(
        rounds=5,
        local__lr=0.2,
        data__columns="",
        data__relabel="",
        data__standardize="site",
        data__holdout=0.2,
    )
    run = fedort.simulate(settings, "simulated", workers=1)
    assert_same_run(deploy(settings), run)
    assert 100 < run.metrics[-1]["holdout_rmse"] < 12_000

    onnx.checker.check_model(exported := run.export("model.onnx"))
    table = pd.read_csv(fedort.predict(exported, "sites/west.data", "out.csv"))
    error = sk.mean_absolute_error(table["price"], table["prediction"])
    assert error < 12_000 and list(table) == ["row", "price", "prediction"]
    for model in run, exported:
        assert fedort.evaluate(model, "sites/west.data")["mae"] == pytest.approx(error, rel=1e-4)
    with pytest.raises(fedort.InputError, match="each site's own statistics"):
        fedort.Predictor(exported)({"size": 3})


def test_evaluate_and_predict_as_commands(folder, cli):
    run = fedort.simulate(experiment(data__test="test.data", evaluation__metrics="auc"), "run", workers=1)
    done = cli(
        "evaluate",
        run.export("m.onnx"),
        "--data",
        "test.data",
        "--json",
        "--predictions",
        "p.csv",
        cwd=folder,
    )
    figures = json.loads(done.exits(0).stdout)
    for name in "loss", "accuracy", "auc":
        assert figures[name] == pytest.approx(run.metrics[-1][f"test_{name}"])
    table = pd.read_csv("p.csv")
    assert sk.roc_auc_score(table["num"] > 0, table["probability_1"]) == pytest.approx(figures["auc"])
    assert sk.confusion_matrix(table["num"] > 0, table["prediction"]).tolist() == figures["confusion"]

    patients(200, 200).drop(columns="num").to_csv("new.data", header=False, index=False, na_rep="?")
    assert pd.read_csv(fedort.predict(run, "new.data", "q.csv"))["probability_1"].equals(
        table["probability_1"]
    )
    assert pd.read_csv(fedort.predict(run, "sites", "r.csv"))["site"].value_counts().to_dict() == SITES
    by_site = fedort.evaluate(run, "sites", metrics=["f1"])
    assert (by_site["examples"], by_site["examples/west"]) == (280, 40) and "f1/west" in by_site


def test_one_site_s_scores_are_no_secure_sum(folder):
    for site in list(SITES)[1:]:
        (folder / "tests" / f"{site}.data").unlink()
    settings = experiment(
        rounds=1, data__site_test="tests", privacy__secure_aggregation=True, stopping__metric="holdout_loss"
    )
    for run in deploy(settings, has_tests=True), fedort.simulate(settings, "simulated", workers=1):
        assert not any(key.startswith("holdout") for key in run.metrics[0])


def test_a_client_that_never_trains_is_not_in_scaffold_s_population(folder):
    keys = {"strategy": "scaffold", "rounds": 3}
    beside = fedort.simulate(experiment(**keys, evaluation__unseen_clients="west"), "beside", workers=1)
    (folder / "sites" / "west.data").unlink()
    without = fedort.simulate(experiment(**keys, data__clients=3), "without", workers=1)
    assert_same_weights(beside.weights(), without.weights())


def test_a_callback_s_metric_stands_in_for_a_built_in_one(folder):
    def report(done):
        done.metrics |= {"test_f1": 7, "mae": 3, "test_loss": 9}

    settings = experiment(data__test="test.data", stopping={"metric": "mae", "target": 4})
    (line,) = fedort.simulate(settings, "run", workers=1, callbacks=[report]).metrics
    assert line["test_f1"] == 7 and line["test_loss"] < 9


def test_a_server_takes_the_classes_names_from_its_training_data(folder):
    names = {"0": "well", "1": "ill", "2": "ill", "3": "ill"}
    run = deploy(experiment(rounds=1, data__relabel=names))
    assert fedort.Predictor(run).classes == ["ill", "well"]
    figures = fedort.evaluate(run, "test.data", metrics=["confusion"])
    assert figures["classes"] == ["ill", "well"]


def test_a_forecast_stands_beside_the_row_that_it_predicts(folder):
    days = pd.DataFrame({"day": [f"+{n}-1" for n in range(40)], "level": np.sin(np.arange(40.0))})
    days.to_csv("days.csv", index=False)
    data = {"train": "days.csv", "clients": 2, "window": 4}
    run = fedort.simulate({"rounds": 1, "model": {"name": "linear"}, "data": data}, "run", workers=1)
    table = pd.read_csv(fedort.predict(run, "days.csv", "out.csv"))
    assert table["day"].tolist()[:-1] == [f"'{day}" for day in days["day"][4:]]
    assert table["from_row"].iloc[-1] == 41 and table[["row", "level"]].iloc[-1].isna().all()
    error = (table["level"] - table["prediction"]).abs().mean()
    assert error == pytest.approx(fedort.evaluate(run, "days.csv")["mae"], rel=1e-4)


def test_patience_waits_for_a_rare_class_and_an_idle_model_is_named(folder, caplog):
    rare = {"data__test": "test.data", "stopping__patience": 2, "local__lr": 0.02, "model__name": "mlp"}
    assert "test_baseline_accuracy" in fedort.simulate(experiment(**rare), "idle", workers=1).metrics[-1]
    assert "gives one class to every example" in caplog.text
    caplog.clear()
    run = fedort.simulate(experiment(**rare, rounds=30, stopping__metric="accuracy"), "idle", workers=1)
    accuracies = [line["test_accuracy"] for line in run.metrics]
    assert (
        len(set(accuracies[1:5])) == 1
        and run.metrics[-1]["test_recall"] > 0
        and "one class" not in caplog.text
    )


def test_a_label_that_only_the_test_data_has_is_named(folder, caplog):
    patients(50, 1).assign(num=[7, *[0, 1] * 24, 0]).to_csv("test.data", header=False, index=False)
    fedort.simulate(experiment(rounds=1, data__test="test.data", data__target="num"), "run", workers=1)
    assert "labels that no training example has, so they cannot be learned: 7" in caplog.text


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"evaluation__metrics": "auc"}, "has no data to judge"),
        ({"evaluation__metrics": "acu", "data__holdout": 0.2}, "there is no acu; did you mean auc"),
        ({"evaluation__metrics": "own.py:median_score", "data__holdout": 0.2}, "which sites cannot add up"),
        ({"evaluation__unseen_clients": ["wets"]}, "no client wets; did you mean west"),
        ({"evaluation__by_client": True, "privacy__secure_aggregation": True}, "shows each client's scores"),
        (
            {
                "rounds": 1,
                "evaluation__only": True,
                "privacy": {"clip": 1, "noise_multiplier": 1},
                "data__standardize": "site",
            },
            "evaluation.only, which releases",
        ),
    ],
)
def test_what_cannot_be_judged_is_refused_at_the_start(folder, keys, cause):
    with pytest.raises(fedort.InputError, match=cause):
        fedort.simulate(experiment(**keys), "run", workers=1)
