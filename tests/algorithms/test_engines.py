"""Programs that could trip an engine, each held to the same Python on NumPy's arrays."""

import numpy as np
import pytest

import fedort
from tests.support import federation
from tests.support.bundles import randn, write_model
from tests.support.engines import ENGINES, ON_THE_GPU
from tests.support.federation import assert_same_weights

G = "client.gradient(client.weights, batch)"
PROGRAMS = {
    "a swap": {
        "begin": "client.scratch['other'] = client.received * 0.5",
        "step": f"client.descend({G})\nclient.weights, client.scratch['other'] = "
        "client.scratch['other'], client.weights",
    },
    "a copy of what then changes": {
        "step": f"before = client.weights\nclient.descend({G} + before - client.kept['last'])\n"
        "client.kept['last'] = before",
    },
    "a view of what then changes": {
        "step": "client.kept['row'] = client.weights['w1'].reshape(-1) + 0\n"
        f"client.descend({G})\nclient.kept['turned'] = client.weights['w2'].T",
        "finish": "client.weights['b1'] += client.kept['row'][:8] + client.kept['turned'][0]",
    },
    "one value in two places": {
        "step": f"client.descend({G} + client.kept['a'] - 0.5 * client.scratch['b'])\n"
        "client.kept['a'] = client.scratch['b'] = client.weights",
    },
    "numbers that become vectors": {
        "begin": "client.scratch['m'] = 0.5",
        "step": f"client.scratch['m'] = 0.9 * client.scratch['m'] + {G}.square()\n"
        f"client.weights -= client.lr * {G} / (client.scratch['m'].sqrt() + 0.1)",
    },
    "a step with no gradient": {"step": "client.weights *= 1 - 0.01 * batch.size / client.total_steps"},
    "tensors by name": {
        "step": f"g = {G}.map(lambda t: t - t.mean(axis=0, keepdims=True))\n"
        "g['b2'] = 0\nclient.descend(g.without('b1') + 2 * g.only('b*'))",
    },
    "tensors changed in place": {
        "step": f"g = {G}\nsame = alias = g['b1'] * 1\nsame += 1\nnp.multiply(same, 0.01, out=same)\n"
        "for name, tensor in client.weights.items(): tensor -= client.lr * g[name]\n"
        "client.weights['b1'] += alias",
    },
    "class counts": {
        "begin": "client.kept['share'] = client.average("
        "lambda b: fedort.algorithms.one_hot(b['target'], 3).mean(axis=0))",
        "step": "offset = np.log(client.kept['share'] + 0.01)\n"
        "def loss(m): return fedort.algorithms.cross_entropy(m.output + offset, batch['target']).mean()\n"
        "client.descend(client.gradient(client.weights, batch, loss))",
    },
}


def assert_the_engines_agree_with_numpy(simulate, overrides, finished_run=None):
    expected = simulate(overrides, "eager", eager=True)
    for compute in [*({"engine": engine} for engine in ENGINES), *ON_THE_GPU]:
        run = simulate(overrides, "-".join(compute.values()), **compute)
        assert_same_weights(run.weights(), expected.weights(), 1e-5)
        assert run.metrics[-1]["train_loss"] == pytest.approx(expected.metrics[-1]["train_loss"], abs=1e-5)
    return expected


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_its_python_does(simulate, written, finished_run, name):
    run = assert_the_engines_agree_with_numpy(simulate, {"strategy.name": written(**PROGRAMS[name])})
    assert np.abs(run.weights()["w1"] - finished_run.weights()["w1"]).max() > 1e-3


@pytest.mark.parametrize("eager", [False, True])
def test_changing_a_vector_s_tensor_in_place_changes_that_vector_alone(simulate, written, eager):
    finish = """\
ones = np.ones_like(client.weights)
mask = ones.copy()
mask['w2'][:, 0] = 0
client.weights = client.received
for tensor in client.weights.values(): tensor *= 2
client.delta = (client.weights - client.received) * mask + ones"""
    expected = {name: 2 * value + 1 for name, value in federation.initial_weights().items()}
    expected["w2"][:, 0] -= federation.initial_weights()["w2"][:, 0]
    run = simulate({"strategy.name": written(finish=finish), "rounds": 1}, eager=eager)
    assert_same_weights(run.weights(), expected, 1e-6)


@pytest.mark.parametrize("read", ["client.server['means']", "client.server.get('means', np.ones((3, 6)))"])
def test_clients_index_a_table_that_the_server_keeps(simulate, written, read):
    bodies = {
        "step": f"client.scratch['seen'] += {read}[batch['target']].sum(axis=0)",
        "finish": "hot = lambda b: fedort.algorithms.one_hot(b['target'], 3)\n"
        "client.send('sums', client.average(lambda b: hot(b).T @ b['features'] / b.size))\n"
        "client.delta = 0\nchange = client.delta.copy()\n"
        "change['w1'] = client.scratch['seen'][:, None] / client.examples\nclient.delta = change",
        "server": "state['means'] = aggregate.sent['sums'][[0, 1, 2]]",
    }
    overrides = {"strategy.name": written(**bodies), "rounds": 2, "local.epochs": 1}
    trained = assert_the_engines_agree_with_numpy(simulate, overrides).weights()["w1"]
    x, y = (np.concatenate(parts) for parts in zip(*federation.client_data().values(), strict=True))
    moved = ("get" in read) + (np.eye(3)[y].T @ x / len(y))[y].mean(axis=0)
    np.testing.assert_allclose(trained, federation.initial_weights()["w1"] + moved[:, None], atol=1e-5)


def test_an_own_loss_on_convolutions_batch_norm_and_dropout(simulate, tmp_path):
    text = """(float[n, 1, 12, 12] x) => (float[n, 3] y) {
        c = Conv(x, k)
        r = Relu(c)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
        b = BatchNormalization(p, scale, shift, mean, var)
        f = Flatten(b)
        on = Constant<value = bool {1}>()
        ratio = Constant<value = float {0.3}>()
        d = Dropout(f, ratio, on)
        y = MatMul(d, w)
    }"""
    weights = {
        "k": randn(2, 1, 5, 5) / 5,
        "scale": 1 + randn(2) / 9,
        "shift": randn(2),
        "w": randn(32, 3) / 6,
    }
    weights |= {"mean": np.zeros(2, np.float32), "var": np.ones(2, np.float32)}
    federation.save(tmp_path / "pictures.npz", (randn(48, 1, 12, 12), np.arange(48) % 3))
    overrides = {
        "model": {"path": str(write_model(tmp_path, text, weights)), "batch_norm": "train"},
        "data": {"train": "pictures.npz", "clients": 2},
        "strategy": {"name": "moon", "layer": "b"},
    }
    moon = assert_the_engines_agree_with_numpy(simulate, overrides).weights()
    plain = simulate(overrides | {"strategy": "fedavg"}, "plain").weights()
    assert np.abs(moon["k"] - plain["k"]).max() > 1e-4
    # Three passes a step move the statistics no more than one does.
    unweighed = simulate(overrides | {"strategy": {"name": "moon", "layer": "b", "mu": 0}}, "no-contrast")
    assert_same_weights(unweighed.weights(), plain, 1e-5)


def test_a_head_that_only_the_algorithm_reads_trains_once_it_is_exposed(simulate, written, tmp_path):
    text = """(float[n, 6] x) => (float[n, 3] y, float[n, 2] side) {
        y = MatMul(x, w)
        side = MatMul(x, u)
    }"""
    start = {"w": randn(6, 3), "u": randn(6, 2)}
    model = {"path": str(write_model(tmp_path, text, start)), "loss": {"output": "y"}}
    step = "client.descend(client.gradient(client.weights, batch, lambda m: m.loss + m['side'].mean()))"
    overrides = {"model": model, "strategy.name": written(step=step), "rounds": 1}
    overrides |= {"local": {"steps": 1, "batch_size": 100, "lr": 1}}
    with pytest.raises(fedort.InputError, match=r'keep it with model.expose = \["side"\]'):
        simulate(overrides)
    trained = simulate(overrides | {"model": model | {"expose": "side"}}).weights()
    x = np.concatenate([x for x, _ in federation.client_data().values()])
    np.testing.assert_allclose(trained["u"], start["u"] - x.mean(axis=0)[:, None] / 2, atol=1e-6)
