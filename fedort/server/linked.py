"""A run's graphs as a device needs them that can only run graphs, such as a browser's tab."""

import numpy as np
import onnx

from fedort.algorithms import plain
from fedort.engine.linking import add_outputs, link
from fedort.engine.parts import PartGraphs
from fedort.engine.probing import giving
from fedort.rounds.program import OWN_WEIGHTS, Program, Stage
from fedort.server.transfers import Published
from fedort.store.bundle import EVAL_GRAPH, SCORES, Bundle, Form
from fedort.wire import federation_pb2 as pb
from fedort.wire.protocol import LINKED, PREDICTOR

_FORMS: tuple[Form, ...] = ("cpu",)  # in standard operators, and the quicker on WebAssembly too


def linked_graphs(bundle: Bundle, program: Program) -> dict[str, Published]:
    """The graphs, by their names as extras. A bundle of release 1 may have neither."""
    contents = {}
    if not bundle.index.not_portable:
        contents[LINKED] = _linked(bundle, program).SerializeToString(deterministic=True)
    if bundle.index.prediction:
        path = bundle.folder / bundle.graph_file(EVAL_GRAPH, _FORMS)
        contents[PREDICTOR] = giving(
            onnx.load_model(path, load_external_data=False), [SCORES]
        ).SerializeToString()
    return {name: Published.of(np.frombuffer(content, np.uint8)) for name, content in contents.items()}


def _linked(bundle: Bundle, program: Program) -> pb.LinkedProgram:
    manifest = bundle.manifest
    parts = PartGraphs(bundle, program.parts, "portable", _FORMS)

    def graph(stage: Stage) -> pb.LinkedProgram.Graph:
        linked = link(stage.graph, parts.find, manifest, with_parameters=False)
        results = add_outputs(linked)
        return pb.LinkedProgram.Graph(
            method=stage.method,
            model=linked.model.SerializeToString(),
            over_data=stage.over_data,
            piece_size=stage.piece_size,
            results=results,
        )

    has_own = any(variable.key == OWN_WEIGHTS for variable in program.variables)
    follows_statistics = has_own and manifest.size > manifest.trainable_size
    return pb.LinkedProgram(
        variables=[
            pb.LinkedProgram.Variable(
                role=variable.role,
                name=variable.name,
                key=variable.key,
                tensors=[pb.LinkedProgram.Tensor(name=n, shape=s) for n, s in variable.tensors.items()],
                is_vector=variable.is_vector,
                accumulates=variable.accumulates,
            )
            for variable in program.variables
        ],
        stages=map(graph, program.stages),
        statistics=graph(plain.statistics(manifest).stages[0]) if follows_statistics else None,
        optimize=bundle.index.optimize and all(part.optimize for part in program.parts.values()),
    )
