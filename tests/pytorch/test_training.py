"""A module trains as PyTorch's own SGD trains it, and afterwards predicts what the export does."""

import copy
import logging

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import fedort

CLASSES = 4


class Recurrent(nn.Module):
    def __init__(self, kind=nn.LSTM, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(9, 5, padding_idx=0)
        self.rnn = kind(5, 6, num_layers=2, batch_first=True, bidirectional=True, dropout=dropout)
        self.out = nn.Linear(12, CLASSES)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0][:, -1])


class FunctionalEmbedding(nn.Linear):
    def __init__(self):
        super().__init__(5, CLASSES)
        self.table = nn.Embedding(CLASSES, 5, padding_idx=-1).weight

    def forward(self, tokens):
        return super().forward(nn.functional.embedding(tokens, self.table, padding_idx=-1).mean(1))


class Tied(nn.Module):
    """Its two LayerNorms start equal, and must train apart."""

    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(CLASSES, 6), nn.Linear(6, CLASSES, bias=False)
        self.out.weight = self.embed.weight
        self.first, self.mix, self.second = nn.LayerNorm(6), nn.Linear(6, 6), nn.LayerNorm(6)
        self.last = nn.RMSNorm(6)

    def forward(self, tokens):
        return self.out(self.last(self.second(self.mix(self.first(self.embed(tokens))).tanh()).mean(1)))


class Misleading(nn.Module):
    """From its graph alone, each of these tensors would get the wrong role."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(6))
        self.register_buffer("weight", torch.randn(6, 6))
        self.encode, self.decode, self.frozen = nn.Linear(6, 5), nn.Linear(5, 6), nn.Linear(6, CLASSES)
        self.decode.weight.data = self.encode.weight.data.T.clone()
        self.frozen.weight.requires_grad = False

    def forward(self, x):
        return self.frozen(self.decode(self.encode((x - self.mean) @ self.weight).tanh()))


class BuiltInBatch(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.out = nn.Conv2d(2, 3, 3), nn.Linear(27, CLASSES)

    def forward(self, x):
        return self.out(self.conv(x).view(len(x), -1))


class OnlyForDynamo(nn.Sequential):
    """The TorchScript exporter has no rule for `diff`."""

    def __init__(self):
        super().__init__(*convolutional(), nn.Linear(CLASSES, CLASSES), nn.Linear(CLASSES, CLASSES))
        self[-1].weight = self[-2].weight
        self[-1].bias.requires_grad = False

    def forward(self, x):
        return super().forward(x.diff(dim=3, prepend=x[..., :1]))


class FixedBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = nn.Linear(6, 5), nn.Linear(6, 5), nn.Linear(5, CLASSES)

    def forward(self, x):
        with torch.no_grad():
            features = self.left(x)
        return self.out(features + self.right(x).detach())


def convolutional():
    layers = [
        nn.Conv2d(2, 3, 3, bias=False),
        nn.BatchNorm2d(3),
        nn.Tanh(),
        nn.Conv2d(3, 3, 1),
        nn.BatchNorm2d(3),
    ]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(27, CLASSES))
    net[4].eval()  # as is usual in fine-tuning
    return net


def sharing_memory():
    net = nn.Sequential(nn.Linear(6, CLASSES), nn.Tanh(), nn.Linear(CLASSES, 6), nn.Linear(6, CLASSES))
    net[2].weight.data = net[0].weight.data.T
    return net


def weight_normed():
    with pytest.warns(FutureWarning):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(6, 5)), nn.Tanh(), nn.Linear(5, CLASSES))


def vectors(count):
    return torch.randn(count, 6)


def pictures(count):
    return torch.randn(count, 2, 5, 5)


def tokens(count):
    return torch.randint(CLASSES, (count, 7))


CASES = {
    "batch-norm": (convolutional, pictures),
    "dynamo": (OnlyForDynamo, pictures),
    "no-grad": (FixedBackbone, vectors),
    "lstm": (Recurrent, tokens),
    "functional-embedding": (FunctionalEmbedding, tokens),
    "tied": (Tied, tokens),
    "misleading": (Misleading, vectors),
    "built-in-batch": (BuiltInBatch, pictures),
    "sharing-memory": (sharing_memory, vectors),
    "weight-norm": (weight_normed, vectors),
    "float64": (lambda: nn.Linear(6, CLASSES).double(), lambda count: vectors(count).double()),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labelled(inputs, count):
    return inputs(count), torch.randint(CLASSES, (count,))


def pytorch_fedavg(net, clients, rounds, steps, lr, decay):
    """Full-batch FedAvg with torch.optim.SGD. Returns the state."""
    state, total = copy.deepcopy(net.state_dict()), sum(len(y) for _, y in clients)
    for _ in range(rounds):
        mean = dict.fromkeys(state, 0)
        for x, y in clients:
            net.load_state_dict(state)
            optimizer = torch.optim.SGD(net.parameters(), lr, momentum=0.5, weight_decay=decay)
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(x), y).backward()
                optimizer.step()
            mean = {name: mean[name] + value * (len(y) / total) for name, value in net.state_dict().items()}
        state = mean
    return state


@pytest.mark.parametrize("case", CASES)
def test_it_trains_as_in_pytorch(case, tmp_path, caplog):
    make, inputs = CASES[case]
    net, twin = (torch.manual_seed(1) and make() for _ in range(2))
    clients, (x, y) = [labelled(inputs, 9), labelled(inputs, 9)], labelled(inputs, 11)
    decay = 0.0 if case == "sharing-memory" else 0.01  # PyTorch would decay that memory twice
    local = {"lr": 0.2, "epochs": 2, "batch_size": 16, "momentum": 0.5, "weight_decay": decay}
    given = {"model": net, "example_input": x[:1], "data": clients, "test": (x, y)}
    run = fedort.simulate({"rounds": 2, "local": local}, tmp_path / "run", workers=1, **given)

    expected = pytorch_fedavg(twin, clients, rounds=2, steps=2, lr=0.2, decay=decay)
    # ONNX's variance is the biased one, over the 81 values of each channel.
    if case in ("batch-norm", "dynamo"):
        first = 0.9**4
        expected["1.running_var"] = first + (expected["1.running_var"] - first) * 80 / 81
    for name, value in net.state_dict().items():
        if value.is_floating_point():
            torch.testing.assert_close(value, expected[name], rtol=0, atol=5e-6, msg=f"{name}: {{}}".format)

    assert fedort.simulate({"rounds": 2, "local": local}, run.folder, **given).metrics == run.metrics
    with torch.no_grad():
        scores = net.eval()(x)
    exported = fedort.Predictor(run.export(tmp_path / "trained.onnx"))
    torch.testing.assert_close(exported(x), scores, rtol=0, atol=5e-6)
    assert run.metrics[-1]["test_loss"] == pytest.approx(nn.functional.cross_entropy(scores, y).item(), 1e-5)
    for tensor in onnx.load(tmp_path / "trained.onnx").graph.initializer:
        np.testing.assert_array_equal(onnx.numpy_helper.to_array(tensor), net.state_dict()[tensor.name])
    ours = [record for record in caplog.records if record.name.startswith("fedort")]
    ours = [record for record in ours if record.name != "fedort.run.recorder"]  # random labels teach nothing
    assert [record.message for record in ours if record.levelno >= logging.WARNING] == []


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (lambda: nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.Linear(8, CLASSES)).eval(), vectors),
        (lambda: Recurrent(nn.LSTM, dropout=0.5), tokens),
        (lambda: Recurrent(nn.GRU, dropout=0.5), tokens),
    ],
    ids=["in-eval-mode", "lstm", "gru"],
)
def test_dropout_is_on_in_training_only(make, inputs, tmp_path):
    net, (x, y) = make(), labelled(inputs, 8)
    trainer = fedort.Trainer(fedort.prepare(net, tmp_path / "bundle", example_input=x))
    assert trainer.backward((x, y)) != trainer.backward((x, y))
    trainer.fit((x, y), epochs=2)
    trainer.load_into(net)
    torch.testing.assert_close(trainer.predict(x), net.eval()(x), rtol=0, atol=5e-6)


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x) if self.training else x)


def test_noise_that_eval_mode_lacks_is_not_exported(tmp_path):
    net, (x, y) = Noisy(6, CLASSES), labelled(vectors, 8)
    trainer = fedort.Trainer(fedort.prepare(net, tmp_path / "bundle", example_input=x))
    assert trainer.backward((x, y)) != trainer.backward((x, y))
    torch.testing.assert_close(trainer.predict(x), net.eval()(x), rtol=0, atol=5e-6)


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(6, CLASSES), nn.Embedding(CLASSES, CLASSES)

    def forward(self, values, unused=None, ids=None, scale=1.0):
        return {"logits": self.left(values) * scale + self.right(ids).mean(1), "other": values.sum(1)}


def test_keyword_inputs_named_outputs_and_lora(tmp_path):
    net, data = TwoWays().requires_grad_(False), {"values": vectors(8), "ids": tokens(8)}
    before = copy.deepcopy(net.state_dict())
    run = fedort.simulate(
        {"rounds": 1, "model": {"loss": {"output": "logits"}, "lora": {"rank": 2}}},
        tmp_path / "run",
        model=net,
        example_input={"scale": 2.0, "ids": data["ids"], "values": data["values"].double().numpy()},
        data=[data | {"y": torch.arange(8) % CLASSES}],
        workers=1,
    )
    assert [name for name, old in before.items() if not torch.equal(old, net.state_dict()[name])] == [
        "left.weight"
    ]
    expected = net(**data, scale=2.0)["logits"]
    torch.testing.assert_close(fedort.Predictor(run)(**data)["logits"], expected, rtol=0, atol=5e-6)


def test_exporting_leaves_the_module_and_the_generator_as_they_were(tmp_path):
    net, x = nn.Sequential(convolutional(), nn.Dropout()), pictures(4)
    net(x).sum().backward()

    def facts():
        values = [*net.state_dict().values(), *(p.grad for p in net.parameters()), torch.get_rng_state(), x]
        return [layer.training for layer in net.modules()], [value.tolist() for value in values]

    before = facts()
    with torch.inference_mode():
        trainer = fedort.Trainer(fedort.prepare(net, tmp_path / "bundle", example_input=x))
    assert facts() == before
    for name, value in trainer.weights.items():
        np.testing.assert_array_equal(value, net.state_dict()[name])


class Unfaithful(nn.Linear):
    def __init__(self):
        super().__init__(6, CLASSES)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        scores = super().forward(x)
        return scores + (scores.round() - scores).detach() if self.training else scores.softmax(1)


def without_gradient(h):
    with torch.no_grad():
        return h * 2


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda h: h * h.data.mean(), "on a value made from 0.weight, 0.bias"),
        (lambda h: h + without_gradient(h), "on a value made from 0.weight, 0.bias"),
        (lambda h: h / len(h), "write x.shape[0] for len(x)"),
    ],
)
def test_what_a_trace_would_change_in_silence_is_named(tmp_path, caplog, function, words):
    net = nn.Sequential(nn.Linear(6, CLASSES), nn.Identity())
    net[1].forward = function
    fedort.prepare(net, tmp_path / "bundle", example_input=vectors(2))
    assert words in caplog.text


def test_what_the_export_cannot_follow_is_named(tmp_path, caplog):
    fedort.prepare(Unfaithful(), tmp_path / "bundle", example_input=vectors(2))
    assert "Unfaithful uses detach(), .data or no_grad() on a value made from weight, bias" in caplog.text
    assert "Unfaithful changes calls as it runs" in caplog.text
    assert "Unfaithful computes something else in eval mode" in caplog.text
