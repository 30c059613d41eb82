import pytest

from fedort import Experiment, InputError


def load(tmp_path, line):
    (tmp_path / "e.toml").write_text(f'rounds = 1\nmodel.name = "mlp"\n{line}\n')
    return Experiment.load(tmp_path / "e.toml")


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("```", "remove the code fence"),
        (r'data.train = "C:\Users\a.csv"', "write paths with /"),
        (r'data.train = "data\train.csv"', "write paths with /"),
        ("local.lr = 0,05", "decimal point"),
        ("local.lr = .05", "as in 0.5"),
        ('local.lr = "0.05"', "without quotes"),
        ("data.standardize = True", "lower case"),
        ("data.classes = [cat, dog]", "double quotes"),
        ("seed: 1", "key = value"),
        ('data.missing = "dorp"', "did you mean drop?"),
        ('data.missing = "mean"', "needs standardize"),
        ("data = { standardize = true, mean = 1 }", "give either"),
    ],
)
def test_a_slip_is_named(tmp_path, line, advice):
    with pytest.raises(InputError) as error:
        load(tmp_path, line)
    assert advice in str(error.value)


def test_what_can_only_mean_one_thing_is_taken(tmp_path):
    assert load(tmp_path, 'local.optimizer = "AdamW"').local.optimizer == "adamw"
    assert load(tmp_path, 'data = "a.csv"').data.train == str(tmp_path / "a.csv")
