"""Each metric agrees with scikit-learn or its definition, centrally and from sites' statistics."""

import itertools
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax
from sklearn import metrics as sk

import fedort
from fedort.config.settings import PLAIN, Schema
from fedort.core.signature import Prediction
from fedort.metrics import named
from fedort.metrics.scorer import Scorer
from fedort.metrics.statistics import Tally

SEEDS = st.integers(0, 2**32)
RATIOS = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "dice": sk.f1_score,
    "iou": sk.jaccard_score,
}


def figures(what, names, scores, targets, sites=0, schema=PLAIN):
    """Central figures from two batches, or federated ones from so many sites."""
    scorer = Scorer(what, {name: named.find(name) for name in names}, is_central=not sites)
    parts = np.array_split(np.arange(len(scores)), sites or 2)
    tallies = [Tally(what, scorer.wanted) for _ in parts] if sites else [scorer.tally()] * 2
    for tally, rows in zip(tallies, parts, strict=True):
        tally.add(scores[rows], targets[rows], schema)
    if sites:
        return scorer.figures(scorer.totals(sum(tally.vector for tally in tallies)))
    return scorer.figures(tallies[0].totals, tallies[0].kept)


def assert_agree(what, expected, scores, targets, **options):
    central, federated = (figures(what, expected, scores, targets, sites, **options) for sites in (0, 3))
    for name, value in expected.items():
        np.testing.assert_allclose(central[name], value, rtol=1e-6, atol=1e-9, err_msg=name)
        bound = federated.get(f"{name}_bound", 0)
        np.testing.assert_allclose(federated[name], value, rtol=1e-6, atol=bound + 1e-9, err_msg=name)
    assert not any(name.endswith("_bound") for name in central)


def by_ratio(truth, chosen, usual):
    return {
        f"{name}_{average}" if average else name: function(
            truth, chosen, average=average or usual, zero_division=0
        )
        for name, function in RATIOS.items()
        for average in (None, "macro", "micro", "weighted")
    }


@given(SEEDS, st.booleans(), st.sampled_from([0, 1, 6]), st.sampled_from([0.01, 1, 30]))
@settings(max_examples=15)
def test_two_classes(seed, has_one_logit, digits, scale):
    random = np.random.default_rng(seed)
    truth = np.array([0, 1, *(random.random(60) < random.random())], np.int64)
    odds = (scale * (random.normal(size=62) + truth).round(digits)).astype(np.float32)  # with ties
    expected = by_ratio(truth, odds > 0, "binary") | {
        "auc": sk.roc_auc_score(truth, odds),
        "average_precision": sk.average_precision_score(truth, odds),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, odds > 0),
        "confusion": sk.confusion_matrix(truth, odds > 0),
    }
    if has_one_logit:
        assert_agree(
            Prediction("classes", 2, "bce", "", ""), expected, odds[:, None], truth[:, None].astype(float)
        )
    else:
        assert_agree(Prediction("classes", 2, "", "", "", 1), expected, np.stack([0 * odds, odds], 1), truth)


@given(SEEDS, st.integers(3, 7), st.sampled_from([0.1, 3]))
@settings(max_examples=15)
def test_many_classes(seed, count, scale):
    random = np.random.default_rng(seed)
    truth = np.array([*range(count), *random.integers(count, size=50)])
    scores = (scale * (random.normal(size=(len(truth), count)) + np.eye(count)[truth])).astype(np.float32)
    p, chosen = softmax(scores.astype(float), axis=1), scores.argmax(1)
    expected = by_ratio(truth, chosen, "macro") | {
        "auc": sk.roc_auc_score(truth, p, multi_class="ovr"),
        "average_precision": sk.average_precision_score(np.eye(count)[truth], p),
        "balanced_accuracy": sk.balanced_accuracy_score(truth, chosen),
        "confusion": sk.confusion_matrix(truth, chosen),
        "top2": sk.top_k_accuracy_score(truth, scores, k=2),
        "perplexity": np.exp(sk.log_loss(truth, p)),
    }
    assert_agree(Prediction("classes", count, "", "", "", 1), expected, scores, truth)


def test_a_class_that_occurs_nowhere_is_left_out_and_pixels_may_be_ignored():
    random = np.random.default_rng(0)
    scores, masks = random.normal(size=(6, 4, 5, 5)), random.choice([0, 1, 2, 255], (6, 5, 5))
    scores[:, 3] = -9
    truth, chosen = masks[masks < 255], scores.argmax(1)[masks < 255]
    assert_agree(
        Prediction("classes", 4, "dice", "", "", 1, True), by_ratio(truth, chosen, "macro"), scores, masks
    )


@given(SEEDS)
@settings(max_examples=8)
def test_many_labels(seed):
    random = np.random.default_rng(seed)
    truth = np.vstack([np.zeros(4), np.ones(4), random.random((40, 4)) < 0.3])
    scores = (random.normal(size=truth.shape) + truth - 1).astype(np.float32)
    expected = by_ratio(truth, scores > 0, "macro") | {
        "auc": sk.roc_auc_score(truth, expit(scores.astype(float))),
        "average_precision": sk.average_precision_score(truth, scores),
        "confusion": sk.multilabel_confusion_matrix(truth, scores > 0),
        "balanced_accuracy": np.mean(
            [sk.balanced_accuracy_score(*x) for x in zip(truth.T, scores.T > 0, strict=True)]
        ),
    }
    assert_agree(Prediction("labels", 4, "bce", "", "", 1), expected, scores, truth)


@given(SEEDS, st.integers(1, 3))
@settings(max_examples=10)
def test_quantities_in_the_target_s_own_units(seed, count):
    random = np.random.default_rng(seed)
    targets = random.normal(size=(30, count))
    scores = targets + random.normal(size=targets.shape)
    truth, predicted = 250_000 + 4000 * targets, 250_000 + 4000 * scores
    functions = {
        "mae": sk.mean_absolute_error,
        "mse": sk.mean_squared_error,
        "rmse": sk.root_mean_squared_error,
        "r2": sk.r2_score,
    }
    expected = {name: function(truth, predicted) for name, function in functions.items()}
    schema = Schema(target_mean=(250_000,), target_std=(4000,))
    assert_agree(Prediction("values", count, "mse", "", "", 1), expected, scores, targets, schema=schema)


def harrell(risks, times, events):
    agreeing = []
    for (risk, time, event), (other, later, also) in itertools.permutations(
        zip(risks, times, events, strict=True), 2
    ):
        if event and (time < later or (time == later and not also)):
            agreeing.append(0.5 if risk == other else risk > other)
    return np.mean(agreeing)


@given(SEEDS, st.sampled_from([0, 3]))
@settings(max_examples=8)
def test_the_c_index(seed, digits):
    random = np.random.default_rng(seed)
    risks = random.normal(size=60).round(digits)
    targets = np.stack([random.exponential(30 * np.exp(-risks)).round(digits), random.random(60) < 0.6], 1)
    expected = {"c_index": harrell(risks, *targets.T)}
    assert_agree(Prediction("risk", 1, "cox", "", ""), expected, risks[:, None], targets)


def test_the_sites_bins_are_fine_enough_for_a_rare_class():
    random = np.random.default_rng(0)
    truth = (random.random(20_000) < 0.05).astype(np.int64)
    odds = random.normal(-3, 1, len(truth)) + truth
    found = figures(Prediction("classes", 2, "bce", "", ""), ["auc"], odds, truth, sites=4)
    assert abs(found["auc"] - sk.roc_auc_score(truth, odds)) < 1e-4 and found["auc_bound"] < 0.005


def test_what_the_data_does_not_define_is_absent():
    with warnings.catch_warnings(action="error"):
        for sites in 0, 2:
            one_class = figures(
                Prediction("classes", 2, "bce", "", ""), ["auc", "f1"], np.ones(4), np.ones(4), sites
            )
            constant = figures(
                Prediction("values", 1, "mse", "", ""), ["r2", "mae"], np.ones(4), np.full(4, 0.1), sites
            )
            assert "auc" not in one_class and one_class["f1"] == 1 and constant == {"mae": 0.9}


def test_a_metric_of_another_task_is_refused_with_those_that_suit():
    with pytest.raises(fedort.InputError, match="auc does not suit a model whose loss is mse; it has mae"):
        Scorer(Prediction("values", 1, "mse", "", ""), {"auc": named.find("auc")})


def test_a_site_that_has_and_predicts_no_positive_has_no_f1():
    what, scores = Prediction("classes", 2, "cross-entropy", "", "", 1), np.array([[1.0, 0.0]] * 3)
    assert not {"f1", "auc"} & figures(what, ["f1", "auc"], scores, np.zeros(3, np.int64)).keys()
