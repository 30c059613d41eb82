"""The privacy guarantee that `fedort inspect` gives: of a run, of an experiment, or of a site's ledger."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedort.client.spending import spent
from fedort.config.experiment import Experiment
from fedort.config.validation import plain
from fedort.core.errors import InputError
from fedort.privacy.calibration import fitted
from fedort.privacy.guarantee import forecast, guarantee
from fedort.privacy.noise import SEEDED_NOISE
from fedort.rounds.messages import Metrics
from fedort.store.run import RunHeader
from fedort.store.site_ledger import LEDGER, SiteLedger

Words = dict[str, str]
_BEARING = ("rounds", "data", "round", "evaluation", "privacy")  # a run's strategy may be none that loads
_DELTA = 1e-5


def of_run(header: RunHeader, metrics: list[Metrics]) -> Words | None:
    if not header.experiment["privacy"]["clip"]:
        return None
    tables = {key: value for key, value in header.experiment.items() if key in _BEARING}
    experiment = Experiment.from_dict(tables | {"model": {"name": "mlp"}})
    words = guarantee(experiment, metrics[-1].get("epsilon") if metrics else 0.0, len(metrics))
    warning = f"None: {SEEDED_NOISE}. A deployment would have this: " * (header.driver == "simulate")
    return words | {"Guarantee": warning + words["Guarantee"]}


def of_experiment(path: Path, overrides: Mapping[str, Any]) -> Words | None:
    """It reads no data and no model, so that it can be had before anyone has agreed to anything."""
    from fedort.run.plan import checked_strategy  # late, since inspecting a folder needs no simulator
    from fedort.simulation.simulate import DRIVER
    from fedort.strategies.soundness import make_schedule

    experiment = Experiment.load(path, overrides)
    if not (clip := experiment.privacy.clip):
        return None
    cohort = experiment.round.clients or experiment.data.clients
    needs_population = experiment.privacy.sampling == "poisson" and not experiment.data.clients
    if needs_population or (experiment.privacy.clips_updates and not cohort):
        raise InputError(f"{path}: the noise depends on the number of clients; add --set data.clients=N")
    experiment = experiment.override({"privacy.clip": plain(clip.resolved()), "round.clients": cohort or 2})
    make_schedule(checked_strategy(experiment, DRIVER), experiment)
    return forecast(fitted(experiment))


def of_site(folder: Path) -> Words | None:
    if not (accounts := SiteLedger(folder / LEDGER).accounts()):
        return None
    runs = {f"Run {account.run[:32]}": f"ε = {spent([account], _DELTA):.4g}" for account in accounts}
    return {"All runs": f"ε = {spent(accounts, _DELTA):.4g} at δ = {_DELTA:g}, for any one example"} | runs
