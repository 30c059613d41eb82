"""A mistake in an algorithm fails at start-up, at the user's line. An eager run shows the values."""

import contextlib
import re

import pytest

import fedort
from tests.support import federation

G = "client.gradient(client.weights, batch)"
MISTAKES = [
    ("step", "if client.steps > 2: pass", "np.where(condition, a, b)"),
    ("step", f"client.descend({G} * min(1, {G}.norm()))", "np.minimum"),
    ("step", "x = math.sqrt(client.lr)", "np.sqrt for math.sqrt"),
    ("step", "for _ in range(client.steps): pass", "not a Python number"),
    ("step", "x = client.weights['w3']", "no trained weight is named w3; the choices are w1"),
    ("step", "x = client.weights.only('fc*')", "no trained weight is named fc*"),
    ("step", "x = client.weigths", "did you mean weights"),
    ("step", "x = client.weights['w1'] + client.weights['w2']", "(6, 8) and a tensor of shape (8, 3)"),
    ("step", "x = client.weights['w2'] @ client.weights['w1']", "is a .T missing"),
    ("step", "x = client.weights + client.weights['b1']", "take one of its tensors by name"),
    ("step", "client.weights['b1'] = client.weights['b2']", "b1 has shape (8), and this is"),
    ("step", "client.received['b1'] = 0", "change its copy()"),
    ("step", "x = client.weights['b1']; x[0] = 1", "np.where(mask, new, x)"),
    ("step", "x = np.sort(client.weights['b1'])", "np.sort cannot be traced; docs/algorithms.md"),
    ("step", "x = np.eye(3)[batch['target']]", "np.take(array, x, axis=0)"),
    ("step", "x = client.received['b1']; x += 1", "client.received cannot be changed in place"),
    ("step", "x = batch['features']; x += 1", "a batch cannot be changed in place"),
    ("step", "x = client.weights['w1'][0]; x += 1", "a view of another tensor cannot be changed"),
    ("step", "x = client.weights['w1']; y = x.T; x += 1; y + 1", "has since changed in place"),
    ("step", "x = client.weights['b1']; x += client.weights['w1']", "cannot hold a tensor of shape (6, 8)"),
    ("step", "client.kept.get('v', client.received); client.kept['v']['b1'] = 1", "also read with get"),
    ("finish", "client.send('c', 1, accumulate=True); client.kept.get('c', 2)", "starts from zero"),
    ("step", "x = batch['labels']", "it has features, target"),
    ("step", "x = len(batch)", "batch.size"),
    ("step", "client.scratch['x'] = batch['features']", "cannot outlast its batch"),
    ("step", "client.server['x'] = 1", "client.send(name, value)"),
    ("step", "client.lr = 0.5", "client.scratch['lr']"),
    ("step", "client.delta = 0", "only in finish"),
    ("step", "x = 'h' in client.kept", "client.kept.get('h', default)"),
    ("step", "x = client.model(client.weights, batch)['hiden']", "did you mean hidden"),
    ("step", "x = client.gradient(client.weights, batch, lambda m: m.output)", "one number"),
    ("step", "x = client.gradient(client.weights, batch, lambda m: client.lr)", "has no gradient"),
    ("step", "x = 1 / 0", "ZeroDivisionError"),
    ("finish", "x = client.gradient(client.weights, None)", "client.average(lambda batch"),
    ("finish", "client.send('x', [1, 2])", "not list"),
]


@pytest.mark.parametrize(("method", "line", "advice"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_is_reported_with_its_line_and_what_to_write(simulate, written, method, line, advice):
    with pytest.raises(fedort.InputError) as raised:
        simulate({"strategy.name": written(**{method: line})})
    assert f"mine.py, line 6, in Mine, at `{line}`: " in str(raised.value)
    assert advice in str(raised.value)


@pytest.mark.parametrize(
    ("bodies", "words"),
    [
        ({"step": "client.weights += np.random.normal()"}, "something else each time"),
        ({"step": "self.n = getattr(self, 'n', 0) + 1; client.weights *= self.n"}, "use client.steps"),
        ({"begin": "self.w = client.weights * 2", "step": "client.weights += self.w"}, "in client.scratch"),
        ({"own_weights": "v"}, "a vector must be assigned to client.kept['v']"),
    ],
)
def test_what_a_graph_would_get_wrong_in_silence_is_refused(simulate, written, bodies, words):
    with pytest.raises(fedort.InputError, match=re.escape(words)):
        simulate({"strategy.name": written(**bodies)})


def test_the_command_exits_with_one_message_and_leaves_no_round(cli, experiment_file, written, tmp_path):
    name = written(step="if client.round: pass")
    cli.simulate(experiment_file, tmp_path / "run", {"strategy.name": name}).fails("line 6", "np.where")
    assert not list(tmp_path.glob("run/rounds/*"))


def test_a_variable_that_is_never_set_reads_as_zero_with_a_warning(simulate, written, finished_run, caplog):
    name = written(step=f"client.descend({G} + client.kept['memroy'])", finish="client.kept['memory'] = 1")
    federation.assert_same_weights(simulate({"strategy.name": name}).weights(), finished_run.weights(), 1e-6)
    assert "reads client.kept['memroy'] and never sets it; did you mean memory" in caplog.text


@pytest.mark.parametrize(
    ("rule", "cause"),
    [("state['pace'] = 1", "did you mean pace?"), ("aggregate.sent['x']", "it failed with KeyError: 'x'")],
)
def test_a_value_that_the_server_does_not_set_is_named(simulate, written, caplog, rule, cause):
    name = written(step=f"client.descend({G} + client.server['paec'])", server=rule)
    with contextlib.suppress(fedort.FedortError):  # in round 1, the second rule fails again
        simulate({"strategy.name": name, "rounds": 1})
    assert f"server['paec'], which the server rule did not set when it was tried; {cause}" in caplog.text


def test_a_value_that_the_server_shapes_otherwise_is_refused(simulate, written):
    name = written(step="client.server.get('p', np.zeros(3))", server="state['p'] = np.zeros(4)")
    with pytest.raises(fedort.InputError, match=r"shape \(4\), and clients read it as .* \(3\)"):
        simulate({"strategy.name": name})


@pytest.mark.parametrize("line", [f"client.kept['g'] = {G}", "client.send('n', 1)"])
def test_an_eager_run_refuses_a_channel_that_only_a_branch_opens(simulate, written, line):
    with pytest.raises(fedort.InputError, match=r"line 6, in Mine, .* outside the branch too"):
        simulate({"strategy.name": written(step=f"if client.steps == 2: {line}")}, eager=True)


def test_an_eager_run_prints_real_values_and_may_branch(cli, experiment_file, written, tmp_path):
    step = f"""\
loss = client.model(client.weights, batch).loss
if client.steps == 0:
    print("loss", float(loss), int(client.examples))
client.descend({G})"""
    overrides = f"strategy.name={written(step=step)}", "rounds=1", "local.batch_size=100"
    options = [word for override in overrides for word in ("--set", override)]
    output = cli("simulate", experiment_file, "-o", tmp_path / "run", "--eager", *options).exits(0).stdout
    printed = {int(size): float(loss) for loss, size in re.findall(r"(?m)^loss (\S+) (\d+)$", output)}
    start = federation.initial_weights()
    assert printed == {
        len(y): pytest.approx(federation.loss_and_accuracy(start, x, y)[0], abs=1e-5)
        for x, y in federation.client_data().values()
    }
