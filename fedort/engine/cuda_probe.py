"""A process that multiplies two numbers on a GPU, or dies trying."""

import sys

import numpy as np
import onnx.parser

from fedort.core.processes import follow_parent
from fedort.engine.runtime import open_session, session_options

_MODEL = """<ir_version: 8, opset_import: ["" : 18]>
probe (float[1, 1] x) => (float[1, 1] y) { y = MatMul(x, x) }"""

if __name__ == "__main__":
    follow_parent()
    model = onnx.parser.parse_model(_MODEL).SerializeToString()
    open_session(model, session_options(1), int(sys.argv[1])).run(None, {"x": np.ones((1, 1), np.float32)})
