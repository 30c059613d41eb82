"""The advice of each refusal can be followed: the model then prepares, and takes a finite step."""

import re
import tomllib
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest

import fedort
from fedort.data.samples import sample
from fedort.preparation.tracing import trace
from tests.support.bundles import exported, index_of, prepared, randn, write_model
from tests.support.graphs import parse

X, Y = "float[n, 4] x", "float[n, 3] y"
# A model gets those that its body names.
ARRAYS = {
    "first": randn(4, 4), "second": randn(4, 4, seed=1), "third": randn(4, 4, seed=2), "last": randn(4, 3),
    "column": randn(4, 1), "kernel": randn(1, 1, 2, 2), "codes": np.ones((4, 4), np.int8),
    "scale": randn(4) + 3, "shift": randn(4, seed=1), "mean": randn(4, seed=2), "variance": abs(randn(4)),
    "step": np.float32(0.1), "rate": np.int64(16000), "yes": np.bool_(True), "zero": np.int64(0),
    "axis0": np.array([0]), "axis1": np.array([1]), "ends": np.array([4]), "four": np.array([4, 4]),
    "square": np.array([-1, 1, 2, 2]), "rows": np.array([-1, 4]), "wide": np.array([0, 1, 1031]),
    "box": np.float32([0, 0, 0, 0, 1, 1, 1, 1]), "ones": np.ones(4, np.float32),
}  # fmt: skip


@dataclass(frozen=True)
class Model:
    body: str = "a = MatMul(x, first) h = Tanh(a) y = MatMul(h, last)"
    inputs: str = X
    outputs: str = Y
    opset: int = 18
    arrays: dict = field(default_factory=dict)

    def write(self, folder):
        arrays = {n: a for n, a in (ARRAYS | self.arrays).items() if re.search(rf"\b{n}\b", self.body)}
        text = f"({self.inputs}) => ({self.outputs}) {{ {self.body} }}"
        return write_model(folder, text, arrays, self.opset, ', "acme" : 1, "ai.onnx.ml" : 1')

    def swap(self, old, new):
        assert old in self.body
        return replace(self, body=self.body.replace(old, new))


def around(middle, **changes):
    """Two layers, with something between them that makes h from a."""
    return Model(f"a = MatMul(x, first) {middle} y = MatMul(h, last)", **changes)


def looped(turn, before=""):
    """A loop whose length follows the data, and whose turn makes t from s."""
    return around(f"""{before} top = ReduceMax<keepdims=0>(x) up = Ceil(top) count = Cast<to=7>(up)
        h = Loop(count, yes, a) <body = turn (int64 i, bool c, float[n, 4] s) => (bool d, float[n, 4] t) {{
            d = Identity(c) {turn} }}>""")


def case(message, model, *ways, **settings):
    """A way is keys to set, the model as exported again, or a function of the message that gives either."""
    return pytest.param(message, model, ways, settings, id=re.sub(r"\W+", "-", message)[:60])


def example(message):
    return tomllib.loads(re.search(r"as in (?:model\.)?(\w+ = {.*})", message)[1])


def suggested(keys):
    return lambda message: keys(re.search(r"(?:did you mean|the choices are) ([\w.]+)", message)[1])


def pool(at):
    def follow(message):
        return {"head": {"classes": 2, "pool": re.findall(r'"(\w+)"', message.partition("pool to")[2])[at]}}

    return follow


def cut(folder, path):
    onnx.utils.extract_model(path, folder / "cut.onnx", ["x"], ["y"])
    return {"path": folder / "cut.onnx", "inputs": None}


def masks(**arrays):
    def write(folder, _):
        np.savez(folder / "masks.npz", **arrays)
        return {"masks": str(folder / "masks.npz")}

    return Files(write)


def loss_graph(body, shape=None, name="y"):
    def write(folder, _):
        onnx.save(parse(body, {name: shape}, output="loss"), folder / "loss.onnx")
        return {"loss": str(folder / "loss.onnx")}

    return Files(write)


@dataclass(frozen=True)
class Files:
    """Keys that name files, which are written first."""

    write: object


PLAIN = Model()
READ, FREEZE = {"loss": {"output": "a"}}, {"freeze": "first"}
BEFORE = r".* name a tensor before it"
KEYS = BEFORE + r", or freeze every weight that comes before it with model\.freeze"
RATE = around("fast = Equal(sr, rate) k = Cast<to=1>(fast) h = Mul(a, k)", inputs="float[n, 4] x, int64 sr")
TEXT = Model("x = Cast<to=1>(text) y = MatMul(x, last)", "string[n, 4] text")
ARGMAX = Model(PLAIN.body + " label = ArgMax<axis=1, keepdims=0>(y)", outputs="int64[n] label")
TWO = Model(PLAIN.body + " z = Neg(y)", outputs=f"{Y}, float[n, 3] z")
TOKENS = Model("h = MatMul(x, last) y = Tanh(h)", "float[n, 5, 4] x, int64[n, 5] mask", "float[n, 5, 3] y")
PIXELS = Model("h = MatMul(x, last) y = Tanh(h)", "float[n, 2, 2, 4] x", "float[n, 2, 2, 3] y")
QUANTIZED = around("q = QuantizeLinear(a, step) h = DequantizeLinear(q, step)")
PICTURE = "p = Reshape(a, square) {} h = Reshape(r, rows)"
NORM = "t = BatchNormalization(s, scale, shift, mean, variance)"
FREE = {"inputs": "float[n, 1, height, width] x", "outputs": "float[n, 1, k, l] y"}
ALL = np.ones((4, 4), bool)
SUM = "loss = ReduceSum<keepdims=0>(y)"

CASES = [
    # Inputs
    case("no input to feed data to", PLAIN, {"inputs": None}, inputs={"x": 0}),
    case("first axis is not the batch in input sr", RATE, example, PLAIN),
    case(r"in input sr \(\)\. Pin", RATE, example, input_shape=[4]),
    case(
        r"mask \(time, batch\)\. Export the model with the batch first",
        replace(TOKENS, inputs="float[time, batch, 4] x, int64[time, batch] mask"),
        TOKENS,
    ),
    case(
        "not the batch in input sr.*state",
        replace(RATE, inputs=f"{X}, int64 sr, float[2, batch, 4] state"),
        example,
        inputs={"state": [0, 1, 2, 3]},
    ),
    case("; export it with the batch first", replace(PLAIN, inputs="float[time, batch, 4] x"), PLAIN),
    case(
        "their sizes differ.* with model.inputs",
        around("h = Add(a, state)", inputs="float[1, 4] x, float[4] state"),
        {"inputs": {"state": 0}},
    ),
    case("srr matches no input", RATE, suggested(lambda name: {"inputs": {name: 16000}}), inputs={"srr": 1}),
    case("sr must be a number", RATE, {"inputs": {"sr": 16000}}, inputs={"sr": [[1], [1, 2]]}),
    case("sr holds int64 values", RATE, {"inputs": {"sr": 16000}}, inputs={"sr": 0.5}),
    case(
        r"do not fill; give one number for all of it, or \[\]",
        around("s = ReduceSum<keepdims=0>(b, axis1) h = Add(a, s)", inputs=f"{X}, float[n, k, 4] b"),
        {"inputs": {"b": 1}},
        {"inputs": {"b": []}},
        inputs={"b": [1, 2]},
    ),
    case("input text is not a tensor of numbers.*extract_model", TEXT, PLAIN, Files(cut)),
    case("inputs: text is not a tensor of numbers.*extract_model", TEXT, Files(cut), inputs={"text": 0}),
    case("declares no shape", replace(PLAIN, inputs="float[] x"), {"input_shape": [4]}),
    case("without the batch$", PLAIN, {"input_shape": [4]}, input_shape=[1, 4]),
    case("name the input that it is for", TOKENS, {"input_shape": {"x": [5, 4]}}, input_shape=[5, 4]),
    case(
        "set model.input_shape to one example's",
        Model(
            "r = Reshape(x, wide) f = Flatten(r) s = Slice(f, axis0, ends, axis1) y = MatMul(s, last)",
            "float[n, k] x",
        ),
        {"input_shape": [1031]},
    ),
    case("at least 16 pixels", None, {"input_shape": [1, 16, 16]}, name="lenet", input_shape=[1, 4, 4]),
    # Losses
    case("several outputs", TWO, example),
    case("no float output", ARGMAX, example),
    case(
        "no output or inner tensor",
        ARGMAX,
        suggested(lambda n: {"loss": {"output": n}}),
        loss={"output": "q"},
    ),
    case("label is not a float tensor; name one", ARGMAX, READ, loss={"output": "label"}),
    case(
        "no batch axis.* a loss graph that passes it on",
        Model("a = MatMul(x, last) y = ReduceSumSquare<keepdims=0>(a)", outputs="float y"),
        loss_graph("loss = Identity(y)"),
    ),
    case("Softmax over another axis", TOKENS.swap("Tanh", "Softmax<axis=1>"), {"class_axis": 1}),
    case(
        'use loss = "bce" or "mse"',
        Model("y = MatMul(x, column)", X, "float[n, 1] y"),
        {"loss": "bce"},
        {"loss": "mse"},
    ),
    case("cannot hold the classes", PLAIN, {"class_axis": 1}, class_axis=2),
    case(
        "2 class_weights for 3", PLAIN, {"loss": {"class_weights": [1, 2, 3]}}, loss={"class_weights": [1, 2]}
    ),
    case(
        "a target of its own",
        PLAIN,
        {"loss": ["cross-entropy", {"kind": "l1", "target": "own"}]},
        loss=["cross-entropy", "l1"],
    ),
    case(
        "is named like an output",
        PLAIN,
        loss_graph(SUM),
        files=loss_graph("loss = ReduceSum(z)", ("n", 3), "z"),
    ),
    case("one output, a float scalar", PLAIN, loss_graph(SUM), files=loss_graph("loss = Neg(y)")),
    # Weights
    case("matches no float initializer", PLAIN, suggested(lambda name: {"freeze": name}), freeze="frist"),
    case("nothing is left to train", PLAIN, {"train": "last", "freeze": "first"}, freeze="*"),
    case(
        "no weight to train",
        Model("y = Add(x, step)", X, "float[n, 4] y"),
        lambda text: {"train": text.split()[-1]},
    ),
    case(
        "use a linear one or an MLP",
        Model(
            "y = ai.onnx.ml.SVMRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], "
            "rho=[0.0], n_supports=0, one_class=0, kernel_params=[0.0, 0.0, 0.0]>(x)",
            X,
            "float[n, 1] y",
        ),
        Model(
            "y = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0], intercepts=[0.0]>(x)",
            X,
            "float[n, 1] y",
        ),
        loss="mse",
    ),
    case(
        "lists of two or more names",
        around("h = MatMul(a, second)"),
        {"tie": [["first", "second"]]},
        tie=[["first"]],
    ),
    case(
        "tie: there is no float",
        around("h = MatMul(a, second)"),
        suggested(lambda n: {"tie": [["first", n]]}),
        tie=[["first", "secnod"]],
    ),
    case(
        "belong together in one list",
        around("b = MatMul(a, second) h = MatMul(b, third)"),
        {"tie": [["first", "second", "third"]]},
        tie=[["first", "second"], ["second", "third"]],
    ),
    case("free to adapt", PLAIN, {"freeze": None}, lora={"rank": 2, "targets": "first"}, freeze="first"),
    case(
        "the model has no float initializer frist; did you mean first",
        PLAIN,
        masks(first=ALL),
        files=masks(frist=ALL),
    ),
    case("must hold only true", PLAIN, masks(first=ALL), files=masks(first=ALL * 2)),
    case(r"and the weight \(4, 4\)", PLAIN, masks(first=ALL), files=masks(first=ALL[0])),
    case(r"it is frozen \(model.freeze", PLAIN, {"freeze": None}, files=masks(first=ALL), freeze="first"),
    case(
        "add it to model.untie",
        Model(
            'a = Add(x, "onnx::Add_1") y = MatMul(a, last)',
            "float[n, 5, 4] x",
            "float[n, 5, 3] y",
            arrays={"onnx::Add_1": np.tile(randn(4), (1, 5, 1))},
        ),
        {"untie": "onnx::Add_1"},
        files=masks(**{"onnx::Add_1": np.arange(20).reshape(1, 5, 4) % 2}),
    ),
    # Heads
    case(
        "must say which output to use: y",
        TWO,
        {"head": {"classes": 2, "output": "y"}, "loss": {"output": "y"}},
        head=2,
    ),
    case(
        "there is no output q",
        PLAIN,
        suggested(lambda n: {"head": {"classes": 2, "output": n}}),
        head={"classes": 2, "output": "q"},
    ),
    case("name the scores before it", ARGMAX, example, head=2),
    case("does not come from a Gemm", TOKENS, pool(0), pool(1), pool(2), head=2),
    case("Gemm, MatMul or Conv; to add", PIXELS, pool(0), pool(-1), head=2),
    case("shared or computed", Model("w = Tanh(last) y = MatMul(x, w)"), pool(0), pool(-1), head=2),
    case("does not suit an output with 2", PLAIN, pool(0), head={"classes": 2, "pool": "mean"}),
    case("with a mask does not suit", PIXELS, pool(0), head={"classes": 2, "pool": "mean", "mask": "x"}),
    case(
        "must declare how many features",
        Model("a = MatMul(x, first) s = Shape(a) t = Abs(s) y = Reshape(a, t)", outputs="float[n, k] y"),
        Model("a = MatMul(x, first) s = Shape(a) t = Abs(s) y = Reshape(a, t)", outputs="float[n, 4] y"),
        {"head": {"classes": 2, "pool": "none", "output": "a"}},
        head={"classes": 2, "pool": "none"},
    ),
    case(
        "there is no input maks",
        TOKENS,
        suggested(lambda name: {"head": {"classes": 2, "pool": "mean", "mask": name}}),
        head={"classes": 2, "pool": "mean", "mask": "maks"},
    ),
    case(
        "y does not come from the new head",
        PLAIN,
        lambda message: {"loss": {"output": message.split()[-1]}},
        head={"classes": 2, "pool": "none"},
        loss={"output": "y"},
    ),
    # Operators
    case("model is quantized.* model.train", QUANTIZED, PLAIN, {"train": "last"}),
    case(
        "quantized model has no gradient.* model.freeze",
        QUANTIZED.swap("h = DequantizeLinear(q, step)", "d = DequantizeLinear(codes, step) h = MatMul(a, d)"),
        {"freeze": "step"},
        train=["step", "first", "last"],
    ),
    case("does not support it" + BEFORE, around("h = acme.Odd(a)"), PLAIN, READ),
    case(
        "no gradient for this operator" + KEYS,
        around("p = Reshape(a, square) d = Det(p) h = Add(x, d)"),
        PLAIN,
        READ,
        FREEZE,
    ),
    case(
        "column-major" + KEYS,
        pooled := around(
            PICTURE.format(
                "m, i = MaxPool<kernel_shape=[1, 1], storage_order=1>(p) f = Cast<to=1>(i) r = Add(m, f)"
            )
        ),
        pooled.swap("order=1", "order=0"),
        READ,
        FREEZE,
    ),
    case(
        "tf_crop_and_resize" + KEYS,
        around(
            PICTURE.format(
                'r = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(p, box, ones)'
            )
        ),
        around(PICTURE.format('c = Slice(p, axis0, ends, axis1) r = Resize<mode="linear">(c, "", ones)')),
        READ,
        FREEZE,
    ),
    case(
        "reduction mul" + KEYS,
        scattered := around(
            "i = ArgMax<axis=1>(x) u = Slice(a, axis0, axis1, axis1) "
            'h = ScatterElements<axis=1, reduction="mul">(a, i, u)'
        ),
        scattered.swap('"mul"', '"add"'),
        READ,
        FREEZE,
    ),
    case(
        "its input 1 is computed from the data" + KEYS,
        around(
            "top = ReduceMax<keepdims=0>(x) s = Sign(top) f = Abs(s) k = Cast<to=7>(f) "
            "ks = Unsqueeze(k, axis0) m = ReduceSum(a, ks) h = Mul(x, m)"
        ),
        around("m = ReduceSum(a, axis1) h = Mul(x, m)"),
        READ,
        FREEZE,
    ),
    case(
        "keep_aspect_ratio_policy needs",
        Model(
            'c = Conv(x, kernel) y = Resize<mode="linear", axes=[2, 3], '
            'keep_aspect_ratio_policy="not_larger">(c, "", "", four)',
            **FREE,
        ),
        {"input_shape": [1, 3, 3]},
        loss="mse",
    ),
    case(
        "output_shape needs",
        Model("y = ConvTranspose<output_shape=[4, 4]>(x, kernel)", **FREE),
        {"input_shape": [1, 3, 3]},
        loss="mse",
    ),
    case(
        "explicit pads",
        padded := around(
            PICTURE.format(
                'm, i = MaxPool<kernel_shape=[2, 2], auto_pad="SAME_UPPER", '
                "dilations=[1, 2], strides=[2, 2]>(p) f = Cast<to=1>(i) r = Sum(m, f, p)"
            )
        ),
        padded.swap('auto_pad="SAME_UPPER"', "pads=[0, 0, 0, 1]"),
    ),
    case(
        "attribute paddings has left the standard",
        around("h = Pad<paddings=[0, 0, 0, 0]>(a)", opset=1),
        around("h = Pad<pads=[0, 0, 0, 0]>(a)", opset=7),
    ),
    case(
        "how many axes its inputs have",
        around("h = Add<broadcast=1, axis=1>(x, shift)", inputs="float[] x", opset=6),
        around("h = Add(x, shift)", inputs="float[] x", opset=7),
        input_shape=[4],
    ),
    case(
        "its batch size is fixed at 9.* dynamic first axis",
        around(
            "h = Add(a, table)",
            inputs="float[9, 4] x",
            outputs="float[9, 3] y",
            arrays={"table": randn(9, 4)},
        ),
        around("h = Add(a, shift)"),
    ),
    case(
        "a copy of weight table for each example.* dynamic first axis",
        Model(
            "a = Concat<axis=1>(x, table) y = Tanh(a)",
            "float[9, 4] x",
            "float[9, 8] y",
            arrays={"table": randn(9, 4)},
        ),
        PLAIN,
        train=["*"],
    ),
    case(
        "the graph gives other values.* dynamic first axis",
        around("m = ReduceSum<keepdims=0>(s, axis0) h = Add(a, m)", inputs="float[2, 4] x, float[2, 2, 4] s"),
        around("m = ReduceSum<keepdims=0>(s, axis1) h = Add(a, m)", inputs=f"{X}, float[n, 2, 4] s"),
    ),
    # Loops and noise
    case(
        'BatchNorm cannot train inside.*"frozen"', looped(NORM), {"batch_norm": "frozen"}, batch_norm="train"
    ),
    case(
        "Dropout cannot train inside" + BEFORE,
        looped("t = Dropout(s, step, yes)"),
        looped("t = Dropout(s, step)"),
        READ,
    ),
    case(
        "cannot be seeded inside" + BEFORE,
        looped("noise = RandomNormalLike(s) t = Add(s, noise)"),
        replace(looped("t = Add(s, noise)"), inputs=f"{X}, float[n, 4] noise"),
        READ,
    ),
    case(
        "its ratio is computed from the data.*model.inputs" + BEFORE,
        around("share = ReduceMean<keepdims=0>(p) h = Dropout(a, share, yes)", inputs=f"{X}, float[n] p"),
        {"inputs": {"p": [0.1]}},
        READ,
    ),
    case("makes no turn" + KEYS, looped("t = Tanh(s)").swap("Ceil", "Floor"), PLAIN, READ, FREEZE),
    case(
        "carries a sequence" + KEYS,
        around("""top = ReduceMax<keepdims=0>(x) up = Ceil(top) count = Cast<to=7>(up)
        list = SequenceConstruct(a)
        all = Loop(count, yes, list)
        <body = turn (int64 i, bool c, seq(float[n, 4]) s) => (bool d, seq(float[n, 4]) t) {
            d = Identity(c) u = SequenceAt(s, zero) v = Tanh(u) t = SequenceInsert(s, v, zero) }>
        h = SequenceAt(all, zero)"""),
        PLAIN,
        READ,
        FREEZE,
    ),
]


def attempt(folder, model, settings, way=None):
    path = model and model.write(folder)
    keys = {key: value for key, value in settings.items() if key != "files"}
    for more in filter(None, (settings.get("files"), way)):
        keys |= more.write(folder, path) if isinstance(more, Files) else more
    return prepared(folder, keys.pop("path", path), **{k: v for k, v in keys.items() if v is not None})


def assert_trains(bundle):
    trainer, random = fedort.Trainer(bundle, lr=0.1), np.random.default_rng(0)
    before = np.concatenate([array.ravel() for array in trainer.weights.values()])
    assert np.isfinite(trainer.step({f.name: sample(f, (4, 3), random) for f in index_of(bundle).signature}))
    after = np.concatenate([array.ravel() for array in trainer.weights.values()])
    assert np.isfinite(after).all()
    assert (after != before).any()
    return trainer


@pytest.mark.parametrize(("message", "model", "ways", "settings"), CASES)
def test_the_advice_works(tmp_path, message, model, ways, settings):
    with pytest.raises(fedort.InputError, match=message) as refusal:
        attempt(tmp_path, model, settings)
    assert ways
    for way in ways:
        found = way(str(refusal.value)) if callable(way) else way
        again = isinstance(found, Model)
        assert_trains(attempt(tmp_path, found if again else model, settings, None if again else found))


def test_missing_external_data_is_found_beside_the_model(tmp_path):
    path = PLAIN.write(tmp_path)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w.bin", size_threshold=0)
    away = (tmp_path / "w.bin").rename(tmp_path / "away")
    with pytest.raises(fedort.InputError, match="keep it beside the model"):
        prepared(tmp_path, path)
    away.rename(tmp_path / "w.bin")
    assert_trains(prepared(tmp_path, path))


def test_a_loop_without_end_trains_with_a_trip_count_or_is_left_out(tmp_path, monkeypatch):
    counted = looped("t = Tanh(s)")
    endless = counted.swap("Loop(count,", 'Loop("",').swap("Identity(c)", "Or(c, yes)")
    with monkeypatch.context() as patch:
        patch.setattr(trace, "_PATIENCE", 0.2)
        with pytest.raises(fedort.InputError, match="give the loop a trip count" + BEFORE):
            attempt(tmp_path, endless, {})
    assert_trains(attempt(tmp_path, counted, {}))
    assert_trains(attempt(tmp_path, endless, READ))


@pytest.mark.parametrize(
    ("model", "settings", "shape"),
    [
        (ARGMAX, {"head": {"classes": 2, "output": "y"}}, (5, 2)),
        (ARGMAX, {"head": {"classes": 2, "output": "h", "pool": "none"}, "lora": 2}, (5, 2)),
        (replace(PLAIN, outputs="float[n, k] y"), {"head": {"classes": 2, "pool": "none"}}, (5, 2)),
        (around("noise = RandomNormalLike(a) h = Add(a, noise)", opset=7), {"random": "training"}, (5, 3)),
    ],
    ids=["inner scores", "inner features", "undeclared features", "noise in opset 7"],
)
def test_a_published_file_needs_no_second_export(tmp_path, model, settings, shape):
    predict = fedort.Predictor(exported(assert_trains(attempt(tmp_path, model, settings)), tmp_path))
    assert predict(randn(5, 4)).shape == shape
    np.testing.assert_array_equal(predict(randn(5, 4)), predict(randn(5, 4)))


def test_text_that_the_loss_does_not_read_is_not_asked_of_the_data(tmp_path):
    model = Model(PLAIN.body + " echo = Identity(id)", f"string[n] id, {X}", f"{Y}, string[n] echo")
    bundle = attempt(tmp_path, model, {})
    assert [field.name for field in index_of(bundle).signature] == ["x", "target"]
    export = onnx.load(exported(assert_trains(bundle), tmp_path))
    assert [value.name for value in export.graph.input] == ["id", "x"]
