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
        ('data.encoding = "gbq"', "data: unknown encoding 'gbq'"),
        ('fleet.encoding = "base64"', "fleet: unknown encoding 'base64'"),
        ('data.decimal = "comma"', "data.decimal: unknown value"),
        ('data.missing = "dorp"', "did you mean drop?"),
        ('data = { missing = "mean", standardize = false }', "needs standardize"),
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
    assert load(tmp_path, r'data.separator = "\t"').data.text_format.delimiter == "\t"
    assert load(tmp_path, r"data.separator = '\t'").data.text_format.delimiter == "\t"  # as from a shell
    with pytest.raises(InputError, match=r"the choices are ',', '\.'"):
        load(tmp_path, 'data.decimal = "comma"')


TYPED = """# Größe in m²
rounds = 1
data.classes = ["café", "tea"]
[model]
path = "m.onnx"
inputs = { sr = 16000, "past.*" = [] }
input_shape = { x = [3] }
random = "training"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_every_way_of_saving_gives_the_same_settings(tmp_path, encoding, line_end):
    (tmp_path / "e.toml").write_bytes(TYPED.replace("\n", line_end).encode(encoding))
    experiment = Experiment.load(tmp_path / "e.toml")
    assert experiment.data.classes == ("café", "tea")
    model = experiment.model
    assert (model.inputs, model.input_shape) == ({"sr": 16000, "past.*": ()}, {"x": (3,)})
    assert model.random == "training"


def test_a_comment_in_another_code_page_does_no_harm(tmp_path):
    (tmp_path / "e.toml").write_bytes('# 実験、東京\nrounds = 7\nmodel.name = "mlp"\n'.encode("shift_jis"))
    assert Experiment.load(tmp_path / "e.toml").rounds == 7


def test_binary_data_is_refused(tmp_path):
    (tmp_path / "e.toml").write_bytes(bytes(range(256)))
    with pytest.raises(InputError, match=r"e\.toml: not valid TOML: this is binary data"):
        Experiment.load(tmp_path / "e.toml")
