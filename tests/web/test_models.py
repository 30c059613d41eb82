"""Under Node, the real exports in tests/models reach the weights that their own frameworks reached."""

import pytest

import fedort
from tests.support.cases import CASES, assert_as_expected
from tests.support.commands import PATIENCE

pytestmark = pytest.mark.web

# Convolutions with external data, BatchNorm's statistics, and integer inputs with a recurrence.
IN_CI = {"lenet_op9", "bn1d", "lstm_batch2_tokens_op14"}


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, id=c.name, marks=[pytest.mark.exhaustive] * (c.name not in IN_CI)) for c in CASES],
)
def test_a_model_trains_as_in_its_own_framework(case, node, tmp_path):
    with fedort.Server(
        case / "experiment.toml", tmp_path / "run", listen="127.0.0.1:0", web="127.0.0.1:0"
    ) as server:
        node(server.web_url, ada={"data": case / "data.npz", "calls": ["check", "run"]}).complete()
        run = server.wait(PATIENCE)
    assert_as_expected(case, run.export(tmp_path / "trained.onnx"))
