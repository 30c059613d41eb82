"""Real exports train as they do in their own frameworks, and go back into their own graphs."""

import numpy as np
import onnx
import onnx_ir
import pytest

import fedort
from fedort.engine import kernels
from fedort.engine.runtime import ort, session_options
from fedort.preparation.passes.pooled_conv import pooled_conv
from tests.support.bundles import MODELS, exported, index_of, initializers, prepared
from tests.support.cases import CASES, assert_as_expected, bundle_of, train_case
from tests.support.engines import each_way

STANDARD = {"conv3d_op17"}  # no native kernel takes their convolutions


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.name)
def test_it_trains_as_in_its_own_framework(case, tmp_path):
    bundle = bundle_of(case)
    for engine in each_way(bundle):
        path = train_case(case, bundle, tmp_path / f"{engine}.onnx", engine=engine)
        assert_as_expected(case, path)

    assert index_of(bundle).optimize  # or it might also break on a version that did not check it
    portable = onnx_ir.load(bundle / "portable_model.onnx").graph
    fused = index_of(bundle).rewrites.get(pooled_conv.summary, 0)
    if kernels.library() and sum(n.op_type == "Conv" for n in portable) > fused and case.name not in STANDARD:
        assert "native_portable_model.onnx" in index_of(bundle).files  # or the self-check has dropped it
    onnx.checker.check_model(path, full_check=True)
    assert all(onnx.defs.has(node.op_type, node.domain) for node in portable.all_nodes())
    before, after = onnx.load(case / "model.onnx"), onnx.load(path)
    assert after.ir_version == before.ir_version
    assert {o.domain: o.version for o in after.opset_import} == {
        o.domain: o.version for o in before.opset_import
    }
    for side in ("input", "output"):
        assert [(v.name, v.type) for v in getattr(after.graph, side)] == [
            (v.name, v.type) for v in getattr(before.graph, side)
        ]
    assert set(initializers(path)) >= set(initializers(case / "model.onnx"))


@pytest.mark.parametrize("case", ["bn_train_op13", "bn_train_op17"])
def test_ort_fuses_the_exported_batch_norm_and_reproduces_the_evaluation(case, tmp_path):
    data = dict(np.load(MODELS / case / "data.npz"))
    trainer = fedort.Trainer(prepared(tmp_path, MODELS / case / "model.onnx"), lr=0.1)
    trainer.fit(data, epochs=3)

    options = session_options(1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    session = ort.InferenceSession(exported(trainer, tmp_path), options)
    assert "BatchNormalization" not in {
        node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node
    }
    (name,) = (value.name for value in session.get_inputs())
    scores = session.run(None, {name: data[name]})[0].astype(np.float64)
    loss = np.mean(np.logaddexp.reduce(scores, 1) - scores[np.arange(len(scores)), data["target"]])
    assert trainer.evaluate(data)["loss"] == pytest.approx(loss, rel=1e-5)
