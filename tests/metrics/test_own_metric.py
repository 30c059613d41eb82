def test_sites_score_a_user_s_metric_with_more_than_two_classes(simulate, tmp_path):
    (tmp_path / "mine.py").write_text("def sure(output, target):\n    return output.max(axis=1)\n")
    run = simulate({"rounds": 1, "data.holdout": 0.3, "evaluation.metrics": [f"{tmp_path / 'mine.py'}:sure"]})
    assert 1 / 3 < run.metrics[0]["holdout_sure"] < 1
