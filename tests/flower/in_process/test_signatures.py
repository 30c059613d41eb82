"""fedort.flower's names and signatures. Once released they must keep working, so only add to this list."""

import fedort.flower
from tests.test_public_api import describe

PINNED = """
NumPyClient(experiment, context, *, data=None, like=None, names=None, engine='auto', device='cpu', threads=1)
NumPyClient.evaluate(parameters, config)
NumPyClient.fit(parameters, config)
NumPyClient.get_parameters(config)
client_app(experiment, *, data=None, names=None, mods=(), engine='auto', device='cpu', threads=1)
evaluate_fn(experiment, *, names=None)
export(experiment, arrays, path, *, like=None, names=None)
initial_arrays(experiment, *, like=None, names=None)
strategy(source, *, ignore=())
"""


def test_names_and_signatures():
    found = [line for name in fedort.flower.__all__ for line in describe(name, getattr(fedort.flower, name))]
    assert found == PINNED.strip().splitlines()
