"""Small models written as text, and a comparison of their gradients with central differences in float64.

A model's body is in `onnx.parser`'s syntax, reads `x` and defines `y`. An input may be a literal, as in
`y = Slice(x, [4], [0], [1], [-2])`. In a shape, a string is a free size.
"""

import ast
import itertools
import math
import re
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

import fedort
from fedort.config.settings import Loss, ModelSettings
from fedort.preparation.pipeline import build
from tests.support.engines import ON_THE_GPU, each_way
from tests.support.reference import evaluator

N = "N"
# None of these sizes is one at which a model is traced.
SIZES = ({N: 2, "L": 5, "H": 4, "W": 7, "D": 3}, {N: 1, "L": 8, "H": 7, "W": 4, "D": 4})

_ATTRIBUTE_OR_TYPE = r"(?:=\s*|\w)\[[^\]]*\]"
_LISTS = "|".join(r"\[" * depth + ".*?" + r"\]" * depth for depth in (4, 3, 2, 1))
_LITERAL = rf"(?:(?<=\()|(?<=, ))({_LISTS}|-?\d[\d.e-]*|True|False)(?=[,)])"
# Adds an offset of its own to each element of the data, whose gradient is then that of x.
_PROBE = """
    count = Size(data) numbers = Range(0, count, 1) places = Mod(numbers, {size}) flat = Gather(probe, places)
    extent = Shape(data) offsets = Reshape(flat, extent) x = Add(data, offsets)
"""
# Every element of y counts, each with a coefficient of its own.
_LOSS = """
    row = Reshape(y, [-1]) count = Size(row) numbers = Range(0, count, 1) ramp = Cast<to=1>(numbers)
    shifted = Add(ramp, 1.0) factors = Sin(shifted) terms = Mul(row, factors)
    loss = ReduceSum<keepdims=0>(terms)
"""


def parse(body, inputs, weights=None, opset=21, output="y", functions=""):
    """`inputs` and `weights` map names to shapes. A weight may also be an array."""
    arrays = draw(weights or {}, np.random.default_rng(0))
    names = (f"literal{at}" for at in itertools.count())

    def hoist(match):
        if match[1] is None:
            return match[0]
        array = np.array(ast.literal_eval(match[1]))
        kind = np.float32 if "." in match[1] else bool if array.dtype == bool else np.int64
        arrays[name := next(names)] = array.astype(kind)
        return name

    body = re.sub(f"{_ATTRIBUTE_OR_TYPE}|{_LITERAL}", hoist, body)
    imports = f'"": {opset}' + ', "local": 1' * bool(functions)
    model = onnx.parser.parse_model(
        f"<ir_version: 10, opset_import: [{imports}]> model () => () {{ {body} }} {functions}"
    )
    graph = model.graph
    graph.input.extend(helper.make_tensor_value_info(n, 1, shape) for n, shape in inputs.items())
    graph.output.append(helper.make_tensor_value_info(output, 1, None))
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    for node in graph.node:
        node.name = node.name or next(filter(None, node.output))
    return model


def draw(shapes, random):
    return {
        name: shape if isinstance(shape, np.ndarray) else random.uniform(-1, 1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def prepare(model, folder, **settings):
    """A bundle, made in this process. Unless told otherwise, its loss is `score(y)`."""
    (folder / "bundle").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    onnx.save(parse(_LOSS, {"y": None}, output="loss"), folder / "loss.onnx")
    settings.setdefault("loss", (Loss(kind=str(folder / "loss.onnx")),))
    return build(ModelSettings(path=str(folder / "model.onnx"), **settings), 0, folder / "bundle")


def coefficients(shape):
    return np.sin(np.arange(math.prod(shape)) + 1.0).reshape(shape)


def score(y):
    return float((y * coefficients(np.shape(y))).sum())


def differences(function, arrays, name, step=1e-6):
    array, gradient = arrays[name], np.zeros(arrays[name].shape)
    for place in np.ndindex(array.shape):
        nudge = np.zeros(array.shape)
        nudge[place] = step
        above, below = (function(arrays | {name: np.asarray(array + by)}) for by in (nudge, -nudge))
        gradient[place] = (score(above) - score(below)) / (2 * step)
    return gradient


def assert_close(actual, expected, name=""):
    """Within what float32 loses over a few dozen operations."""
    scale = max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-5 * scale, equal_nan=False, err_msg=name)


@dataclass(frozen=True)
class Case:
    body: str
    x: tuple = (N, 3, 4)
    weights: dict = field(default_factory=dict)
    opset: int = 21
    same_as: str | None = None  # a body at opset 21 for the reference to run instead
    sizes: tuple = SIZES
    functions: str = ""

    def __str__(self):
        shapes = [self.x, *(getattr(w, "shape", w) for w in self.weights.values())]
        return f"{''.join(self.body.split())[:90]}-{'-'.join('x'.join(map(str, s)) for s in shapes)}"

    def model(self):
        return parse(self.body, {"x": self.x}, self.weights, self.opset, functions=self.functions)

    def reference(self):
        return evaluator(parse(self.same_as, {"x": self.x}, self.weights) if self.same_as else self.model())

    def check(self, folder):
        """Compare the loss and every element of every gradient, on both engines. Returns the bundle."""
        fixed_batch = isinstance(self.x[0], int)
        shapes = [(sizes[N], *(sizes.get(size, size) for size in self.x[1:])) for sizes in self.sizes]
        weights = draw(self.weights, np.random.default_rng(0))
        probed = self.opset >= 11 and not fixed_batch  # Range is younger, and the batch may not be freed
        model, trained = self.model(), dict(weights)
        if probed:
            trained["probe"] = np.zeros(size := max(map(math.prod, shapes)), np.float32)
            body = _PROBE.format(size=size) + self.body
            model = parse(body, {"data": self.x}, trained, self.opset, functions=self.functions)
        bundle = prepare(model, folder, train=tuple(trained))
        trainers = [fedort.Trainer(bundle.folder, engine=engine) for engine in each_way(bundle.folder)]
        trainers += [fedort.Trainer(bundle.folder, **compute) for compute in ON_THE_GPU]
        reference = self.reference()
        for seed, shape in enumerate(shapes):
            x = np.random.default_rng(seed + 1).uniform(-1, 1, shape).astype(np.float32)
            arrays = {name: array.astype(np.float64) for name, array in (weights | {"x": x}).items()}
            expected = {name: differences(reference, arrays, name) for name in [*weights, *["x"] * probed]}
            for trainer in trainers:
                loss = trainer.backward({"data" if probed else "x": x})
                assert_close(loss, score(reference(arrays)), "loss")
                found = dict(trainer.gradients)
                if probed:
                    found["x"] = found["probe"][: x.size].reshape(shape)
                for name, gradient in expected.items():
                    assert_close(found.get(name, 0), gradient, name)
        return bundle
