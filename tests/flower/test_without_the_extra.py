SCRIPT = """
import sys

sys.modules["flwr"] = None  # which is how Python marks a module as absent
import fedort

print(fedort.Experiment.from_dict({"rounds": 2, "model": {"name": "mlp"}}).rounds)
try:
    import fedort.flower
except ImportError as error:
    print(error)
"""


def test_it_says_what_to_install(cli):
    said = cli.python("-c", SCRIPT).exits(0).stdout
    assert said == '2\nfedort.flower needs an extra: pip install "fedort[flower]"\n'
