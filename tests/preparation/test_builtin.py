import numpy as np
import pytest

import fedort
from fedort.config.settings import ModelSettings
from fedort.preparation.builtin import builtin_model
from tests.support.bundles import exported, prepared, randn


@pytest.mark.parametrize(("name", "size"), [("mlp", 199_210), ("lenet", 44_426), ("cnn", 1_663_370)])
def test_the_models_have_their_papers_sizes_and_pytorch_s_initialisation(tmp_path, name, size):
    trainer = fedort.Trainer(prepared(tmp_path, name=name))
    assert trainer.manifest.size == size
    for layer in {name.partition(".")[0] for name in trainer.weights}:
        weight, bias = trainer.weights[f"{layer}.weight"], trainer.weights[f"{layer}.bias"]
        bound = weight[0].size ** -0.5
        assert 0.9 * bound < np.abs(weight).max() <= bound and 0 < np.abs(bias).max() <= bound
        assert weight.std() == pytest.approx(bound / 3**0.5, rel=0.15)


def test_they_take_other_shapes_and_classes(tmp_path):
    trainer = fedort.Trainer(prepared(tmp_path, name="lenet", input_shape=[3, 16, 20], classes=4))
    assert fedort.Predictor(exported(trainer, tmp_path))(randn(2, 3, 16, 20)).shape == (2, 4)
    with pytest.raises(fedort.InputError, match="at least 16 pixels"):
        prepared(tmp_path, name="lenet", input_shape=[1, 8, 8])


@pytest.mark.parametrize(
    ("name", "size"), [("resnet20", 272_474), ("resnet18-gn", 11_173_962), ("char-lstm", 822_570)]
)
def test_the_larger_ones_have_pytorch_s_sizes(name, size):
    weights = builtin_model(ModelSettings(name=name), 0).graph.initializers
    assert sum(w.const_value.size for key, w in weights.items() if "running" not in key) == size


def test_char_lstm_learns_a_repeating_line(tmp_path):
    trainer = fedort.Trainer(
        prepared(tmp_path, name="char-lstm", input_shape=[6], classes=5), optimizer="adam"
    )
    lines = (np.arange(5)[:, None] + np.arange(7)) % 5
    trainer.fit((lines[:, :-1], lines[:, 1:]), epochs=40)
    assert trainer.evaluate((lines[:, :-1], lines[:, 1:]))["accuracy"] == 1
