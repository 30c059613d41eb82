"""A process that multiplies and convolves on a GPU, or dies trying. cuBLAS and cuDNN load only when used."""

import sys

import numpy as np
import onnx.parser

from fedort.core.processes import follow_parent
from fedort.engine.compute import Compute
from fedort.engine.runtime import session_options

_MODEL = """<ir_version: 8, opset_import: ["" : 18]>
trial (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { square = MatMul(x, x) y = Conv(square, x) }"""


def trial(compute: Compute) -> None:
    session = compute.open_session(onnx.parser.parse_model(_MODEL).SerializeToString(), session_options(1))
    (result,) = session.run(None, {"x": np.ones((1, 1, 2, 2), np.float32)})
    if not np.allclose(result, 8, rtol=0.01):
        sys.exit(f"it computed {result.item()} in place of 8")


if __name__ == "__main__":
    follow_parent()
    trial(Compute(device=sys.argv[1]))
