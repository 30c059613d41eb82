"""Clients in lockstep get what each would get alone, to rounding."""

import logging

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedort
from fedort.algorithms import release1
from fedort.algorithms.fedsam import FedSam
from fedort.algorithms.tracing.tracer import trace
from fedort.config.settings import LocalSettings
from fedort.config.settings.training import ParameterGroup
from fedort.engine.compute import Compute
from fedort.engine.loading import load_module
from fedort.engine.lockstep import histories
from fedort.engine.lockstep.batching import Unsupported
from fedort.engine.lockstep.lockstep import Lockstep
from fedort.engine.lockstep.round import Member, Round
from fedort.engine.loop import fit
from fedort.engine.probing import made_up
from fedort.participant import Participant
from fedort.rounds.local_rules import NormalizedSteps, Proximal
from fedort.rounds.personal import ParameterSplit
from fedort.simulation.eager import EagerBackend
from fedort.simulation.worker import Worker
from fedort.store.bundle import Bundle
from tests.support import federation
from tests.support.bundles import MODELS, prepared, randn, write_model
from tests.support.cases import bundle_of

COMPUTE = Compute().resolved()
# Between them: Gemm and MatMul, embeddings, tied weights, attention, BatchNorm, dropout and other losses.
CASES = [
    "bn1d", "gpt_tied_dynlen_op14", "hf_bert_batch1_dynamo", "keras2_layernorm", "logistic_binary_strings",
    "mlp_bce_op13", "shared_layer_3d_op19", "tied_lm_op17", "two_heads_op17",
]  # fmt: skip


class NumPyWithDirtyMemory:
    def __getattr__(self, name):
        return getattr(np, name)

    def empty(self, shape, dtype):
        return np.full(shape, np.nan, dtype)


def program_for(bundle, algorithm, local):
    split = ParameterSplit(bundle.manifest)
    if isinstance(algorithm, fedort.Algorithm):
        return trace(algorithm, local, split).program
    return release1.program_for(algorithm, local.relative(), split)


def assert_as_alone(bundle, program, members):
    start, size = bundle.initial_weights(), bundle.manifest.trainable_size
    together, module = (
        Round(Lockstep(bundle, program, COMPUTE), start, 3, members),
        load_module(bundle, program, COMPUTE),
    )
    results = []
    for at, member in enumerate(members):
        module.set_weights(start)
        module.reset([(variable, start) for variable in program.of("received")])
        assert together.losses[at] == pytest.approx(fit(module, *member).loss, rel=1e-4)
        results.append(sent := module.get_weights())
        sent[:size] = module.read(*program.of("delta")) if program.of("delta") else sent[:size] - start[:size]
        np.testing.assert_allclose(together.total(np.eye(len(members))[at]), sent, rtol=0, atol=1e-5)
        assert together.norms()[at] == pytest.approx(np.linalg.norm(sent[:size]), rel=1e-3, abs=1e-6)
    factors = np.linspace(0.5, 1, len(members))
    np.testing.assert_allclose(together.total(factors), factors @ results, rtol=0, atol=2e-5)


@st.composite
def local_settings(draw):
    momentum = draw(st.sampled_from([0.0, 0.9]))
    return LocalSettings(
        lr=0.05,
        batch_size=draw(st.integers(2, 7)),
        **{draw(st.sampled_from(["epochs", "steps"])): draw(st.integers(1, 3))},
        momentum=momentum,
        nesterov=bool(momentum) and draw(st.booleans()),
        weight_decay=draw(st.sampled_from([None, 0.1])),
        clip_norm=draw(st.sampled_from([None, 0.5])),
        groups=draw(st.sampled_from([(), (ParameterGroup(match=("*2",), lr_scale=2.0, weight_decay=0.0),)])),
    )


@given(
    local_settings(),
    st.sampled_from([None, Proximal(0.5), NormalizedSteps(), FedSam(0.05)]),
    st.lists(st.integers(1, 15), min_size=1, max_size=5),
    st.booleans(),
)
@settings(max_examples=40)
def test_any_linear_optimizer_and_clients_of_any_sizes(small_bundle, local, algorithm, sizes, has_kernels):
    bundle = Bundle.open(small_bundle)
    members = [
        Member(made_up(bundle, 30).take(slice(at, at + size)), local, at) for at, size in enumerate(sizes)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDORT_KERNELS", str(int(has_kernels)))
        patch.setattr(histories, "np", NumPyWithDirtyMemory())
        assert_as_alone(bundle, program_for(bundle, algorithm, local), members)


def check_model(bundle):
    local = LocalSettings(lr=0.02, batch_size=4, momentum=0.5, weight_decay=0.1)
    members = [Member(made_up(bundle, size), local, size) for size in (11, 4, 12)]
    assert_as_alone(bundle, program_for(bundle, None, local), members)


@pytest.mark.parametrize("case", CASES)
def test_exported_models(case):
    check_model(Bundle.open(bundle_of(MODELS / case)))


def test_each_client_has_its_own_dropout(tmp_path):
    text = (
        "(float[n, 4] x) => (float[n, 3] y) { h = MatMul(x, v) d = Dropout(h, ratio, on) y = MatMul(d, w) }"
    )
    weights = {"v": randn(4, 9), "w": randn(9, 3), "ratio": np.float32(0.4), "on": True}
    check_model(Bundle.open(prepared(tmp_path, write_model(tmp_path, text, weights))))


@pytest.mark.parametrize(
    ("case", "optimizer", "reason"),
    [("lenet_op9", "sgd", "trains through Conv"), ("mlp_dynamo", "adam", "is not linear")],
)
def test_what_the_algebra_does_not_cover_is_named(case, optimizer, reason):
    bundle, local = Bundle.open(bundle_of(MODELS / case)), LocalSettings(optimizer=optimizer)
    with pytest.raises(Unsupported, match=reason):
        assert_as_alone(bundle, program_for(bundle, None, local), [Member(made_up(bundle, 3), local, 0)])


@pytest.fixture
def crowd(simulate, monkeypatch):
    """Simulates 40 unequal clients in this process. Returns the run, and how often a client trained alone."""

    def in_this_process(_, writer, population):
        backend = EagerBackend(writer, population)
        plan = writer.plan
        backend._worker = Worker(
            plan.bundle, COMPUTE, plan.experiment.fleet.faulty, plan.channels.encoded_program
        )
        return backend

    def run(keys, **options):
        alone, fit_alone = [], Participant._fit
        with monkeypatch.context() as patch:
            patch.setattr("fedort.simulation.simulate.Pool", in_this_process)
            patch.setattr("fedort.simulation.simulate.WorkerProcesses.start", lambda *_: None)
            patch.setattr(Participant, "_fit", lambda *given: alone.append(1) or fit_alone(*given))
            return simulate(CROWD | keys, **options), len(alone)

    return run


CROWD = {
    "rounds": 2,
    "data.train": "pooled.npz",
    "data.clients": 40,
    "data.partition": "quantity",
    "local.batch_size": 4,
}


@pytest.mark.parametrize(
    "keys",
    [
        {"data.holdout": 0.2, "local.epochs": [1, 2], "strategy.name": "fedprox"},
        {"privacy": {"clip": 0.2, "noise_multiplier": 0.1}},
        {"compression.upload": {"kind": "top-k", "fraction": 0.5}},
        {"privacy.secure_aggregation": True, "strategy.name": "fednova"},
        {"fleet.faulty": {"kind": "sign-flip", "fraction": 0.1}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_a_simulation_is_the_same_with_and_without(crowd, keys):
    (together, alone), (apart, everyone) = crowd(keys), crowd(keys, output="apart", lockstep=False)
    assert alone < 0.1 * everyone
    federation.assert_same_weights(together.weights(), apart.weights(), 1e-5)
    for ours, theirs in zip(*map(federation.untimed, (together.metrics, apart.metrics)), strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            assert ours[name] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), name


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy.name": "scaffold"},
        {"strategy.name": "median"},
        {"local.epochs": 90, "local.batch_size": 64, "rounds": 1},
    ],
    ids=str,
)
def test_the_rest_train_alone(crowd, keys, monkeypatch):
    monkeypatch.setattr("fedort.engine.lockstep.lockstep.MAX_HISTORY", 2000)
    run, alone = crowd(keys)
    assert alone == 40 * len(run.metrics)


def test_a_wrong_derivation_is_caught_before_the_first_round(crowd, monkeypatch, caplog):
    right = Round.total
    monkeypatch.setattr(Round, "total", lambda self, factors: right(self, 1.01 * factors))
    with caplog.at_level(logging.DEBUG, "fedort"):
        assert crowd({})[1] == 80
    assert "another result" in caplog.text


def test_a_client_that_diverges_is_named(crowd):
    with pytest.raises(fedort.FedortError, match=r"diverged .*on client"):
        crowd({"local.lr": 1e30})


def test_the_number_of_workers_changes_no_bit(simulate):
    one, three = (simulate(CROWD, f"run{workers}", workers) for workers in (1, 3))
    federation.assert_same_weights(one.weights(), three.weights())
