"""Distributed noise: each device's share, and what their secure sum comes to."""

import dp_accounting as dp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedort
from fedort.client.secure import Terms
from fedort.config.settings import LocalSettings
from fedort.privacy.shares import check_grid
from fedort.rounds.messages import Clipping, Shares, Task
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.graph import design
from tests.privacy.test_mechanism import Federation

SHARED = {"noise": "distributed", "secure_aggregation": True}


@pytest.mark.parametrize("cohort", [3, 30])
def test_the_fewest_honest_survivors_add_the_whole_noise(cohort):
    federation = Federation(40_000, cohort, clip=0.5, noise_multiplier=2, **SHARED)
    survivors = design(cohort, 1 / 3, 0.05).least
    assert federation.task.shares.survivors == survivors
    step = federation.play(np.zeros((survivors - cohort // 20, 40_000)))
    assert (cohort * step).std() == pytest.approx(2 * 0.5, rel=0.015)


@given(st.floats(1e-6, 1e3), st.floats(0.05, 50), st.integers(2, 2000), st.integers(0, 999))
def test_a_share_is_whole_on_a_grid_that_any_attempt_keeps(norm, multiplier, cohort, seed):
    federation = Federation(50, cohort, clip=norm, noise_multiplier=multiplier, **SHARED)
    delta, fixed = (
        np.random.default_rng(seed).normal(0, norm, 50),
        FixedPoint(federation.task, federation.channels.upload),
    )
    noisy, noise = (federation.send(str(seed), x) for x in (delta, 0 * delta))
    step = fixed.step(cohort, cohort)
    assert step == fixed.step(2, 2)
    whole = fixed.decode(fixed.encode(noisy, step), step)[0]["delta"]
    assert (whole * step == noisy.vectors["delta"]).all() and cohort * abs(whole).max() < 2**31
    assert 0.99 * norm < np.linalg.norm(whole * step - noise.vectors["delta"]) <= norm


def test_a_run_spends_what_its_renyi_divergence_allows_and_keeps_its_shares(simulate):
    private = {"privacy": SHARED | {"clip": "adaptive", "epsilon": 4}, "round.min_clients": 3}
    run = simulate(private | {"privacy.clip": 0.1})
    event = dp.GaussianDpEvent(run.experiment["privacy"]["noise_multiplier"])
    assert dp.rdp.RdpAccountant().compose(event, 3).get_epsilon(1e-5) == pytest.approx(4, rel=2e-3)
    assert 3.99 < simulate(private, "adaptive").metrics[-1]["epsilon"] <= 4
    with pytest.raises(fedort.InputError, match="shares make up the noise was 3 and is now 2"):
        simulate(private | {"privacy.clip": 0.1, "privacy.max_colluding": 0.4})
    with pytest.raises(fedort.InputError, match="too small for the grid"):
        simulate({"privacy": SHARED | {"clip": 1, "noise_multiplier": 1e-7}}, "faint")


def test_a_device_sends_no_share_of_noise_in_the_clear_or_on_a_grid_without_end():
    clipping = Clipping(1.0, noise=0.5)
    task = Task("train", 1, 0, LocalSettings(), clipping=clipping, shares=Shares(2.0**-16, 2))
    with pytest.raises(fedort.InputError, match="only a share of the noise"):
        Terms(False, None).sender(None, None, task, None)
    with pytest.raises(fedort.InputError, match="too fine"):
        check_grid(clipping, Shares(1e-310, 2))
