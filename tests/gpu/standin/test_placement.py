"""Where CUDA's wheels put things and what they copy, on the stand-in. `make test-cuda-standin` runs these.

No kernel computes anything, so no result is looked at.
"""

import ctypes
import tempfile
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest

import fedort
from fedort.data.loading import load
from fedort.engine.gpu import rewrites
from fedort.engine.runtime import VERSION
from fedort.store.bundle import Bundle
from tests.gpu.standin.build import LIBRARY
from tests.gpu.test_on_a_gpu import NOISY, STRATEGIES
from tests.support import federation
from tests.support.bundles import MODELS, prepared, randn, write_model
from tests.support.cases import CASES, bundle_of
from tests.support.isolation import isolated

LOSS = -4  # a copy out of the GPU is logged with a negative size
SCALAR = 8
# Their sizes come out of kernels, so here they can only be loaded.
SIZED_BY_KERNELS = ("embedding_bag_batch1_dynamo", "hf_whisper_dynamo_noopt")


def copies_of(action):
    """The size of each copy to the GPU or from it while the action runs."""
    library = ctypes.CDLL(LIBRARY)
    (count := ctypes.c_longlong.in_dll(library, "copy_count")).value = 0
    action()
    return (ctypes.c_longlong * 2**16).in_dll(library, "copies")[: count.value]


def beyond_scalars(copies):
    return sorted(size for size in copies if not 0 < size <= SCALAR)


def batch_of(case):
    return dict(np.load(case / "data.npz"))


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_every_model_loads_steps_and_evaluates(case, engine):
    for fused in True, False:
        trainer = fedort.Trainer(bundle_of(case), fused=fused, engine=engine, device="cuda")
        if case.name in SIZED_BY_KERNELS:
            return
        assert LOSS in copies_of(lambda: trainer.step(batch_of(case)))  # noqa: B023
    assert min(copies_of(lambda: trainer.evaluate(batch_of(case)))) < 0


@pytest.fixture(
    scope="module", params=["mlp", "cnn", "dropout", "resnet_op17", "transformer_op20", "gelu_tanh20"]
)
def usual(request, tmp_path_factory):
    """A bundle and a batch."""
    folder, labels = tmp_path_factory.mktemp("model"), np.arange(12) % 3
    if request.param in ("mlp", "cnn"):
        return prepared(folder, name=request.param), (randn(12, 1, 28, 28), labels)
    if request.param == "dropout":
        model = write_model(folder, NOISY, {"a": randn(4, 300), "b": randn(300, 3)})
        return prepared(folder, model), (randn(12, 4), labels)
    return bundle_of(MODELS / request.param), batch_of(MODELS / request.param)


@pytest.mark.parametrize(
    "optimizer", [{}, {"momentum": 0.9, "clip_norm": 1.0}, {"optimizer": "adamw"}], ids=str
)
def test_a_step_copies_only_its_batch_and_scalars_in_and_its_loss_out(usual, engine, optimizer):
    bundle, batch = usual
    trainer = fedort.Trainer(bundle, fused=True, engine=engine, device="cuda", **optimizer)
    arrays = load(batch, Bundle.open(bundle).signature).take(slice(None)).arrays
    for _ in range(2):  # the portable engine goes to its spares and back
        trainer.step(batch)
    for _ in range(2):
        copies = copies_of(lambda: trainer.step(batch))
        expected = sorted([LOSS, *(array.nbytes for array in arrays.values())])
        if (1, 20) < VERSION < (1, 32):  # whose Concat also sends a table, for a convolution's gradient
            copies = [size for size in copies if size < 0 or size in expected]
        assert beyond_scalars(copies) == expected


def test_weights_move_in_one_copy_each_way_and_zeros_in_none(usual, engine):
    trainer = fedort.Trainer(usual[0], momentum=0.9, fused=True, engine=engine, device="cuda")
    weights = trainer.get_vector()
    assert beyond_scalars(copies_of(lambda: trainer.set_vector(weights))) == [weights.nbytes]
    assert beyond_scalars(copies_of(trainer.reset_optimizer)) == []
    fetched = beyond_scalars(copies_of(trainer.get_vector))
    assert sum(fetched) == -weights.nbytes
    assert len(fetched) == 1 or (engine == "portable" and VERSION < (1, 32))


def test_examples_stay_on_the_gpu_from_one_round_to_the_next(small_bundle, engine):
    trainer, (x, y) = (
        fedort.Trainer(small_bundle, fused=True, engine=engine, device="cuda"),
        federation.examples(700, 0),
    )
    assert x.nbytes in copies_of(lambda: trainer.fit((x, y), batch_size=100))
    sent = [size for size in copies_of(lambda: trainer.fit((x, y), batch_size=100)) if size > SCALAR]
    assert sorted(sent) == [4 * 100] * 7 + [8 * 100] * 7  # the rows' numbers, and the labels


@pytest.mark.parametrize("name", STRATEGIES)
def test_an_algorithm_s_steps_send_nothing_back_but_their_losses(experiment_file, tmp_path, engine, name):
    def fetched(epochs):
        overrides = {"strategy.name": name, "rounds": 1, "local.epochs": epochs, "local.batch_size": 1000}
        overrides |= {"round.clients": 1, "data.clients": 3}
        experiment, output = fedort.Experiment.load(experiment_file, overrides), tmp_path / str(epochs)
        with fedort.Server(experiment, output, listen="127.0.0.1:0") as server:
            client = fedort.Client(server.address, tmp_path / "clients/ada.npz", engine=engine, device="cuda")
            return sum(size for size in copies_of(lambda: take_part(client)) if size < 0)

    def take_part(client):
        with suppress(fedort.FedortError):  # a server rule may divide by the loss, which here is zero
            client.run()

    assert fetched(6) - fetched(2) == 4 * LOSS


@pytest.mark.training
def test_the_stand_in_would_notice_lopsided_padding(monkeypatch):
    monkeypatch.setattr(rewrites, "_ALWAYS", [])
    case = MODELS / "keras3_conv_same_strides"
    with pytest.raises(fedort.FedortError, match=r"the GPU failed: .* cuDNN"):
        fedort.Trainer(bundle_of(case), engine="training", device="cuda").step(batch_of(case))


def test_a_gpu_that_is_too_old_for_the_wheel_is_named(cli):
    report = cli("doctor", environment={"STANDIN_CAPABILITY": "70"}).exits(1).stdout
    assert ("For this GPU, run: fedort install cuda12" in report) == (VERSION >= (1, 27))


def test_a_gpu_that_computes_nothing_fails_its_trial(cli, experiment_file, tmp_path):
    done = cli(
        "simulate",
        experiment_file,
        "-o",
        tmp_path / "run",
        "--device",
        "cuda:1",
        environment={"FEDORT_GPU_CHECKS": "1"},
    )
    done.fails("--device cuda:1: a trial of it", "in place of 8")


ON_RAY = """
import sys, ray, fedort
ray.init("local", num_cpus=1, num_gpus=2, include_dashboard=False)
others = []

def take_the_first_gpu(_):
    if not others:
        others.append(ray.remote(num_gpus=1, num_cpus=0)(type("Other", (), {})).remote())
        ray.get(others[0].__ray_ready__.remote())

fedort.simulate(*sys.argv[1:], backend="ray", device="cuda", workers=1, on_round=take_the_first_gpu)
"""


def test_a_process_that_ray_reuses_moves_to_the_gpu_that_it_is_given(cli, experiment_file, tmp_path):
    log, used = tmp_path / "allocations", defaultdict(set)
    with tempfile.TemporaryDirectory() as short:  # Ray's sockets need a short path
        environment = {"STANDIN_LOG": str(log), "RAY_TMPDIR": short}
        cli.python(*isolated("-c", ON_RAY, experiment_file, tmp_path / "run"), environment=environment).exits(
            0
        )
    for process, gpu in map(str.split, log.read_text().splitlines()):
        used[process].add(gpu)
    assert sorted(map(sorted, used.values())) == [["0"], ["0", "1"]]  # the driver, and the worker
