import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedort import Experiment
from fedort.codecs.packing import as_bytes
from fedort.config.validation import plain
from fedort.coordinator.tasks import make_task
from fedort.core.manifest import Manifest
from fedort.privacy.mechanism import ClientLevel, enforced
from fedort.privacy.noise import SeededNoise
from fedort.rounds.messages import Checkpoint, Update
from fedort.rounds.personal import ParameterSplit
from fedort.secure_aggregation.fixed_point import FixedPoint
from fedort.secure_aggregation.settings import amend_task
from fedort.strategies import Strategy
from fedort.strategies.aggregator import Aggregator
from fedort.strategies.channels import Channels
from fedort.strategies.stages import Stages


class Federation:
    """The stages and the aggregator, with changes that the test makes up."""

    def __init__(self, size, cohort, upload="none", **privacy):
        tables = {"round": {"clients": cohort}, "privacy": privacy, "compression": {"upload": upload}}
        self.experiment = Experiment.from_dict({"rounds": 1, "model": {"name": "mlp"}} | tables)
        self.experiment = self.experiment.override(
            {"privacy.clip": plain(self.experiment.privacy.clip.resolved())}
        )
        self.split = ParameterSplit(Manifest.pack([("w", (size,), "weight")]))
        self.channels = Channels(Strategy(), self.split, self.experiment)
        self.mechanism = ClientLevel(self.experiment, SeededNoise(0))
        self.aggregator = Aggregator(self.channels, self.mechanism, None, io.BytesIO)
        self.last = Checkpoint(0, np.zeros(size, np.float32))

    @property
    def task(self):
        task = make_task(
            self.experiment, self.channels, self.mechanism, self.last, "train", self.last.round + 1, 0
        )
        return amend_task(task, self.experiment)

    def send(self, client, delta):
        vectors = {"delta": np.array(delta, np.float32)}
        stages = Stages(self.task, self.split, self.channels.program)
        return stages.outgoing(client, vectors, {"weight": 1}, {}, SeededNoise(0))[0]

    def play(self, deltas):
        for client, delta in enumerate(deltas):
            self.aggregator.add(self.send(str(client), delta), 0)
        before, self.last = self.last, self.aggregator.finish(self.last)[0]
        return self.last.weights - before.weights


UPLOADS = ["none", "fp16", "int8", {"kind": "top-k", "fraction": 0.9, "error_feedback": False}, "masked"]


@given(
    st.sampled_from(UPLOADS),
    st.floats(1e-6, 1e3),
    st.floats(0.99, 1e4),
    st.integers(1, 3000),
    st.integers(0, 999),
)
def test_what_the_server_decodes_is_within_the_norm(upload, norm, excess, size, seed):
    masked = upload == "masked"
    federation = Federation(
        size, 5, "none" if masked else upload, clip=norm, noise_multiplier=1, secure_aggregation=masked
    )
    delta = np.random.default_rng(seed).standard_t(3, size)
    update = federation.send(str(seed), delta * (norm * excess / np.linalg.norm(delta)))
    if masked:
        fixed = FixedPoint(federation.task, federation.channels.upload)
        decoded = fixed.decode(fixed.encode(update, step := fixed.step(5, 5)), step)[0]["delta"] * step
    else:
        decoded = federation.channels.upload.unpack(as_bytes(update.packed))["delta"]
    assert 0.9 * norm < math.hypot(*decoded.tolist()) <= norm
    assert enforced(update, federation.task.clipping).vectors["delta"] is update.vectors["delta"]


def test_the_mean_has_equal_weights_and_a_fixed_denominator():
    step = Federation(2, cohort=4, clip=1, noise_multiplier=0).play([[30, 40], [0.1, 0]])
    np.testing.assert_allclose(step, [0.7 / 4, 0.8 / 4], rtol=1e-5)


@pytest.mark.parametrize(
    ("privacy", "deviation"),
    [
        ({"clip": 0.5}, 2 * 0.5),
        ({"clip": 0.5, "local_noise": True}, 2 * 0.5 * math.sqrt(3)),
        ({"clip": {"kind": "adaptive", "norm": 0.5, "count_noise": 1.25}}, 0.5 / math.sqrt(1 / 4 - 1 / 6.25)),
    ],
)
def test_the_noise_has_the_stated_deviation_and_is_new_each_round(privacy, deviation):
    federation = Federation(100_000, cohort=4, noise_multiplier=2, **privacy)
    first, second = (federation.play(np.zeros((3, 100_000))) for _ in range(2))
    assert first.std() == pytest.approx(deviation / 4, rel=0.01)
    assert abs(first.mean()) < deviation / 4 * 0.015 and abs(np.corrcoef(first, second)[0, 1]) < 0.015


@pytest.mark.parametrize("local", [False, True])
def test_the_count_of_unclipped_clients_has_its_noise(local):
    clip = {"kind": "adaptive", "norm": 1, "lr": 0.01, "count_noise": 2}
    federation, norms = Federation(1, 100, clip=clip, noise_multiplier=1, local_noise=local), []
    for _ in range(500):
        federation.play([[0], [1e6]])
        norms.append(federation.last.ledger.norm)
    assert np.diff(np.log(norms)).std() * 100 / 0.01 == pytest.approx(2 * math.sqrt(1 + local), rel=0.1)


def test_an_adaptive_clip_follows_the_papers_rule_to_the_quantile():
    federation = Federation(1, 20, clip={"kind": "adaptive", "quantile": 0.75}, noise_multiplier=0)
    sizes, expected = np.arange(1.0, 21), 0.1
    for _ in range(80):
        federation.play(sizes[:, None])
        expected *= math.exp(-0.2 * (np.mean(sizes <= expected) - 0.75))
        assert federation.last.ledger.norm == pytest.approx(expected)
    assert 14 < expected < 16


def test_the_server_holds_a_dishonest_client_to_the_bounds():
    clipping = Federation(2, 2, clip={"kind": "adaptive", "norm": 1}, noise_multiplier=1).task.clipping
    update = enforced(Update(("a",), {"unclipped": 99}, {"delta": np.float32([300, 400])}), clipping)
    assert update.scalars == {"unclipped": 0.5}
    np.testing.assert_allclose(update.vectors["delta"], [0.6, 0.8], rtol=1e-5)
