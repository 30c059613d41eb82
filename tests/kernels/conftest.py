import numpy as np
import onnx
import pytest

from fedort.engine import kernels
from fedort.engine.runtime import CPU, session_on, session_options
from fedort.graph.builder import KERNELS, building_into, make_outputs
from fedort.graph.proto import ProtoGraph, empty_model


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(library, marks=pytest.mark.kernels) for library in kernels.usable_libraries() or [None]
    ],
    ids=lambda library: library and library.stem,
)
def kernel(request):
    """Runs one operator, in each build that this machine can run. Three threads must give the same bits."""

    def run(op_type, *arrays, outputs=1, **attributes):
        model, feeds = empty_model(), {f"in{at}": np.ascontiguousarray(a) for at, a in enumerate(arrays)}
        model.opset_import.add(domain=KERNELS, version=1)
        with building_into(graph := ProtoGraph(model.graph, "out")):
            kinds = {name: onnx.helper.np_dtype_to_tensor_dtype(a.dtype) for name, a in feeds.items()}
            inputs = [graph.add_input(None, name, kind) for name, kind in kinds.items()]
            for output in make_outputs(op_type, inputs, outputs, KERNELS, **attributes):
                graph.add_output(output)
        results = []
        for threads in 1, 3:
            (options := session_options(threads)).register_custom_ops_library(str(request.param))
            options.enable_cpu_mem_arena = False  # so that a sanitizer sees where each tensor ends
            results.append(session_on(CPU, model.SerializeToString(), options).run(None, feeds))
        for alone, together in zip(*results, strict=True):
            np.testing.assert_array_equal(alone, together)
        return results[0] if outputs > 1 else results[0][0]

    return run
